"""The tokens of one call of `generate`, in which finished rows leave and others may have to wait.

The loop and its callbacks always see the whole batch, a token at a time. While some rows wait for
pages, the others run on ahead of the loop, and their tokens are kept until it gets there.
"""

from collections import defaultdict, deque
from typing import Any

import numpy as np
import torch

from ...engine import Snapshot
from ...engine.paged.autocast import Cast, CastDecoder
from ...engine.paged.memory import Memory
from ...engine.paged.runner import PagedDecoder, to_device
from ...engine.paged.scheduler import Logits, Scheduler
from ...engine.session import pool_for
from ..generation.callbacks import stock_name
from ..generation.steps import Steps
from .caches import unload
from .changes import CallbackWatch
from .sampler import PagedSampler

_NO_ROOM = "the GPU has too little free memory for the cache of"


class PagedSteps:
    """To the loop, it is both the steps and the sampler."""

    scores = None

    def __init__(
        self,
        steps: Steps,
        model: Snapshot,
        paged: PagedDecoder,
        bound: Any,
        prompts: list[Any],
        sampler: PagedSampler,
        criteria: Any,
        config: Any,
    ) -> None:
        """`steps` take over if a callback changes the model."""
        self._steps, self._model, self._paged, self._bound = steps, model, paged, bound
        self._prompts, self._sampler, self.custom = prompts, sampler, steps.custom
        ends = (c.eos_token_id for c in criteria if stock_name(c) == "EosTokenCriteria")
        self._ends = {-1, *(token for each in ends for token in each.flatten().tolist())}
        self._pads = config._pad_token_tensor is not None
        self._is_finished, self._unfinished = np.zeros(len(prompts), bool), len(prompts)
        self._early: dict[int, deque[int]] = defaultdict(deque)  # the tokens ahead of the loop
        self._memory: Memory | None = None
        self._cast: Cast | None = None

    def first(self, input_ids: torch.Tensor, config: Any) -> Logits | None:
        steps, model, self._width = self._steps, self._model, input_ids.shape[1]
        self._watch = CallbackWatch(steps, model, self._bound)
        if isinstance(self._paged, CastDecoder):
            embedding = model.embedding.weight
            weights = self._bound.binding.tensors(model.module)[0]
            weights.pop(next(index for index, each in enumerate(weights) if each is embedding))
            self._cast = Cast(model, self._paged, weights)
            model = self._cast.model
        memory, pool = steps.sessions.pop()
        if getattr(memory, "key", None) != self._watch.key:
            memory = Memory(model, self._paged, self._watch.key, pool_for(model, pool))
        self._memory, left = memory, steps.max_length - self._width - 1
        self._scheduler = Scheduler(model, memory, self._prompts, max(left, 0), steps.patch.calls)
        return self._advance(input_ids)

    def ahead(self, input_ids: torch.Tensor) -> Any:
        if self._memory is None:
            return self._steps.ahead(input_ids)
        if self.custom.streamer or input_ids.shape[1] >= self._steps.max_length:
            return None
        # The rows that end with this token may leave the pages that the others need.
        if (
            self._early
            or self._waiting()
            or not self._scheduler.has_room()
            or self._watch.has_changed()
        ):
            return None
        return self._advance(input_ids)

    def next(self, input_ids: torch.Tensor) -> Any:
        if self._memory is not None and self._watch.has_changed():
            self._hand_over(input_ids.shape[1] - 1)
        return self._steps.next(input_ids) if self._memory is None else self._advance(input_ids)

    def choose(self, input_ids: torch.Tensor, logits: Any) -> torch.Tensor:
        if self._memory is None:
            return self._sampler.choose(input_ids, logits)
        if not (self._early or self._waiting()):
            return self._sampler.choose_for(input_ids, logits, again=False)
        if self.custom.processor or self._sampler.has_state:
            needs = "all rows at once, which a logits processor needs; pass fewer rows"
            raise torch.OutOfMemoryError(f"{_NO_ROOM} {needs}")
        self._keep(input_ids, logits)
        while self._waiting():
            self._run_ahead(input_ids)
            self._keep(input_ids, self._advance(input_ids))
        tokens = self._column({row: each.popleft() for row, each in self._early.items()}, input_ids)
        self._early = defaultdict(deque, {row: each for row, each in self._early.items() if each})
        return tokens

    def drop(self, finished: torch.Tensor) -> bool:
        """Without a token to pad them with, they go on."""
        if self._memory is None or not self._pads:
            return False
        rows = np.flatnonzero(finished.numpy() & ~self._is_finished).tolist()
        self._is_finished[rows], self._unfinished = True, self._unfinished - len(rows)
        self._scheduler.release(rows)
        for row in rows:
            self._early.pop(row, None)
        return True

    def finish(self, returns_cache: bool, undone: int) -> None:
        memory, self._memory, is_cast = self._memory, None, self._cast is not None
        self._cast = self._scheduler = None  # type: ignore[assignment]
        if memory is not None:
            self._steps.sessions.put(memory, self._model, lambda keep: keep and not is_cast)
        self._steps.finish(returns_cache, undone)

    def _waiting(self) -> list[int]:
        """The rows that need a token now, and have no pages."""
        if len(self._scheduler.running) == self._unfinished:
            return []
        rows = np.flatnonzero(~self._is_finished & (self._scheduler.lengths == 0))
        return [row for row in rows.tolist() if row not in self._early]

    def _advance(self, input_ids: torch.Tensor) -> Logits | None:
        if self._cast and any(self.custom) and input_ids.shape[1] > self._width:
            self._cast.refresh()  # nothing tells of a change in place
        waiting = self._waiting()
        new = input_ids[:, self._width :].cpu().numpy() if waiting else None
        tokens = {row: np.r_[self._prompts[row], new[row]] for row in waiting}  # type: ignore[index]
        logits = self._scheduler.advance(input_ids.select(1, -1), tokens)
        if logits is None and waiting:
            length = len(tokens[waiting[0]])
            raise torch.OutOfMemoryError(f"{_NO_ROOM} even one row of {length} tokens")
        return logits

    def _keep(self, input_ids: torch.Tensor, logits: Logits | None) -> None:
        if logits is not None:
            tokens = self._sampler.choose_for(input_ids, logits, again=True).tolist()
            for row in logits.rows.tolist():
                self._early[row].append(tokens[row])

    def _run_ahead(self, input_ids: torch.Tensor) -> None:
        """Until each row that runs has reached an EOS or the end, or has lost its pages."""
        while len(rows := self._scheduler.running):
            newest = {row: self._early[row][-1] for row in rows.tolist()}
            column = self._column(newest, input_ids).clamp_(min=0)
            input_ids = torch.cat([input_ids, column[:, None]], dim=1)
            is_full = input_ids.shape[1] >= self._steps.max_length
            self._scheduler.release(
                r for r, token in newest.items() if is_full or token in self._ends
            )
            self._keep(input_ids, self._scheduler.advance(column, {}))

    def _column(self, tokens: dict[int, int], input_ids: torch.Tensor) -> torch.Tensor:
        column = np.zeros(len(input_ids), np.int64)
        column[list(tokens)] = list(tokens.values())
        return to_device(column, input_ids.device)

    def _hand_over(self, length: int) -> None:
        """Leave transformers' cache as the model's forward would have, after `length` tokens."""
        if self._early or self._waiting():
            raise torch.OutOfMemoryError(f"{_NO_ROOM} all rows, and a callback changed the model")
        memory: Any = self._memory
        scheduler, cache = self._scheduler, next(iter(self._steps.cache.values()))
        unload(memory, self._model, self._paged, scheduler.tables, scheduler.lengths, cache, length)
        self._steps.advance({}, length + 1 - self._width)
        self.finish(returns_cache=False, undone=0)
