"""The tokens of one call of `generate` with drafts.

The loop still takes one token of each row at a time, so its criteria and its streamer see nothing
beyond the token that ends a row. What a round gives beyond that token waits here.
"""

from collections import deque
from typing import Any

import numpy as np
import torch

from ...engine import Snapshot
from ...engine.paged.runner import PagedDecoder, to_device
from ...engine.session import pool_for
from ...engine.speculation.drafter import Drafter
from ...engine.speculation.model import PagedModel
from ...engine.speculation.rounds import Rounds
from ...engine.speculation.workspace import Workspace
from ..generation.sampler import Sampler
from ..generation.steps import Steps
from ..paged.caches import unload
from ..paged.changes import CallbackWatch
from .drafters import sampling_of
from .processors import Processors

MOST_ROWS = 16


def why_without_drafts(steps: Steps, sampler: Sampler, prompts: Any, config: Any) -> str | None:
    if prompts is None:
        return "it is given a cache, or more than left-padded text"
    if (rows := len(prompts)) > MOST_ROWS:
        return f"it has more than {MOST_ROWS} rows"
    if rows > 1 and (any(steps.custom) or config.return_dict_in_generate):
        return "it has several rows, and a callback or return_dict_in_generate"
    return Processors(sampler).obstacle(rows)


class DraftedSteps:
    """To the loop, it is both the steps and the sampler."""

    def __init__(
        self,
        steps: Steps,
        sampler: Sampler,
        target: tuple[Snapshot, PagedDecoder],
        bound: Any,
        drafter: Drafter,
        prompts: Any,
        config: Any,
    ) -> None:
        """`steps` take over if a callback changes the model."""
        self._steps, self._sampler, self._processors = steps, sampler, Processors(sampler)
        self._target, self._bound, self._drafter, self._prompts = target, bound, drafter, prompts
        self.custom, self._pads = steps.custom, config._pad_token_tensor is not None
        self._queues = {row: deque[int]() for row in range(len(prompts))}
        self._workspace: Workspace | None = None
        self._length = 0  # of the tokens before the newest

    @property
    def scores(self) -> Any:
        return self._sampler.scores

    def first(self, input_ids: torch.Tensor, config: Any) -> None:
        steps, model, rows = self._steps, self._target[0], len(self._prompts)
        rule = self._processors.rule(sampling_of(model.decoder), model.decoder.head.n)
        self._on_host = self._processors.need_the_host or any(self.custom)
        self._runs_ahead = not (self._on_host or config.return_dict_in_generate)
        weights = model.weights + (self._drafter.model or model).weights
        self._watch = CallbackWatch(steps, model._replace(weights=weights), self._bound)
        self._width = input_ids.shape[1]
        key = (self._watch.key, self._drafter.key, self._drafter.most, rule, rows, self._on_host)
        workspace, pool = steps.sessions.pop()
        if getattr(workspace, "key", None) != key:
            workspace = Workspace(key, pool_for(model, pool), model.like.device)
        self._workspace = workspace
        target = PagedModel("target", *self._target, workspace, self._drafter.most + 1)
        self._rounds = Rounds(workspace, target, self._drafter, rule, rows, steps.patch)
        self._padding = self._width - np.array([len(prompt) for prompt in self._prompts])
        shortest = to_device(self._processors.shortest - self._padding, workspace.device)
        self._rounds.choice.shortest.copy_(shortest)
        self._rounds.start(self._prompts, max(steps.max_length - self._width, 1))
        self._given = input_ids.to(workspace.device) if self._on_host else input_ids

    def ahead(self, input_ids: torch.Tensor) -> Any:
        return self._steps.ahead(input_ids) if self._workspace is None else None

    def next(self, input_ids: torch.Tensor) -> Any:
        return self._steps.next(input_ids) if self._workspace is None else None

    def choose(self, input_ids: torch.Tensor, logits: Any) -> torch.Tensor:
        while self._workspace is not None and not all(self._queues.values()):
            if not self._advance(input_ids):
                self._hand_over(input_ids.shape[1] - 1)
                logits = self._steps.next(input_ids)
        if self._workspace is None:
            return self._sampler.choose(input_ids, logits)
        tokens = [0] * len(input_ids)
        for row, queue in self._queues.items():
            tokens[row] = queue.popleft()
        self._length = input_ids.shape[1]
        if self._processors.kept:
            self._sampler.keep(*self._processors.kept[self._length - self._round_start])
        return torch.tensor(tokens, device=input_ids.device)

    def drop(self, finished: torch.Tensor) -> bool:
        """Without a token to pad them with, they go on."""
        if self._workspace is None or not self._pads:
            return False
        for row in finished.nonzero().flatten().tolist():
            if self._queues.pop(row, None) is not None:
                self._rounds.end(row)
        return True

    def finish(self, returns_cache: bool, undone: int) -> None:
        if returns_cache and self._workspace is not None and self._length:
            self._hand_over(self._length)
        self._close(has_pages=True)
        self._steps.finish(returns_cache, undone)

    def _advance(self, input_ids: torch.Tensor) -> bool:
        """By a round, unless a callback has changed the model or the longest length."""
        rounds, self._round_start = self._rounds, input_ids.shape[1]
        if (rounds.lengths >= rounds.limits).all():
            return False
        if not rounds.pending:
            rounds.launch(self._process if self._on_host else None)
        if self._runs_ahead and (rounds.furthest < rounds.limits).any():
            rounds.launch()
        if self._length and self._watch.has_changed():  # the GPU is busy meanwhile
            return False
        for row, tokens in rounds.read().items():
            self._queues[row] += tokens
        return True

    def _process(self, logits: torch.Tensor, tokens: torch.Tensor) -> tuple[Any, dict[str, Any]]:
        """Processors see a row with its padding."""
        rounds, texts = self._rounds, {}
        for row in np.flatnonzero(rounds.lengths < rounds.limits).tolist():
            new = tokens[row, len(self._prompts[row]) : rounds.lengths[row] + len(logits) - 1]
            texts[row] = torch.cat([self._given[row], new])
        return self._processors.apply(logits, texts), self._processors.filters

    def _hand_over(self, length: int) -> None:
        """Leave transformers' cache as the model's forward would have, after `length` tokens."""
        target, cache = self._rounds.target, next(iter(self._steps.cache.values()))
        lengths = length - self._padding
        unload(target.memory, *self._target, target.tables, lengths, cache, length)
        self._steps.advance({}, length + 1 - self._width)
        self._close(has_pages=False)

    def _close(self, has_pages: bool) -> None:
        workspace, self._workspace = self._workspace, None
        if workspace is not None:
            self._steps.sessions.put(workspace, self._target[0], lambda keep: keep and has_pages)
