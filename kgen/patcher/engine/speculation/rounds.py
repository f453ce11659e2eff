"""Rounds of drafting, checking and accepting, each in one graph.

The tokens and the lengths stay on the device, so a round can start before the host has read the
one before it.
"""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from ...kernels import Launch
from ...report import Patch
from ..graphs import Graph
from ..paged.runner import to_device
from .choice import Choice, Rule
from .drafter import Drafter, last_tokens
from .length import DraftLength
from .model import PagedModel, chunks, packed
from .workspace import Workspace

_ENDED = -(2**20)  # as a length, which stays negative whatever a round adds to it
_FEWEST_TOKENS = 4096
_OF_DRAFTER = "drafter's "  # its kernels may be of another dtype

# From a check's logits and the rows' tokens with its drafts, to scores and the kernel's filters.
Process = Callable[[torch.Tensor, torch.Tensor], tuple[torch.Tensor, dict[str, Any]]]


class _Round(NamedTuple):
    drafts: int
    result: (
        torch.Tensor
    )  # on the host: the tokens at each position, and how many of any drafts held
    done: Any  # an event


class Rounds:
    def __init__(
        self,
        workspace: Workspace,
        target: PagedModel,
        drafter: Drafter,
        rule: Rule,
        rows: int,
        patch: Patch,
    ) -> None:
        self.target, self._workspace, self._drafter = target, workspace, drafter
        self._calls, self._checks = patch.calls, patch.checks
        self.choice = Choice(rule, workspace, (drafter.most + 1, rows, target.model.decoder.head.n))
        self._policy, self._has_q = DraftLength(target, drafter, rows), drafter.model is not None
        own = drafter.model.kernels if drafter.model else {}
        self._kernels = target.model.kernels | {_OF_DRAFTER + k: found for k, found in own.items()}
        self._lengths, self._limits = workspace.tensor("lengths", torch.int64, 2, rows)
        self.pending: deque[_Round] = deque()  # which the host has not read

    def start(self, prompts: Sequence[Any], new_tokens: int) -> None:
        """All but each prompt's last token, which the first round checks with its drafts."""
        self.lengths = np.array([len(prompt) for prompt in prompts])  # as far as the host knows
        self.limits, self._drafted = self.lengths + new_tokens, np.zeros_like(self.lengths)
        self._is_behind, device = self._drafter.lags, self._workspace.device
        self._lengths.copy_(to_device(self.lengths, device))
        self._limits.copy_(to_device(self.limits, device))
        self._make_room()
        for row, prompt in zip(self._tokens, prompts, strict=True):
            row[: len(prompt)] = to_device(prompt, device)
        self.target.open(self.lengths)
        self._drafter.open(self._workspace, self.target, self.lengths)
        for span in chunks(np.zeros_like(self.lengths), self.lengths - 1):
            ids, whole = packed(self._tokens, *span), self._drafter.reads_prompt
            hidden = self.target.prefill(ids, *span, self._calls, whole)
            self._drafter.read(self._tokens, *span, hidden, self._calls)

    def end(self, row: int) -> None:
        self.limits[row] = 0
        self._limits[row].zero_()

    @property
    def furthest(self) -> Any:
        """The lengths, if the pending rounds accept all."""
        return self.lengths + sum(each.drafts + 1 for each in self.pending)

    def launch(self, process: Process | None = None) -> None:
        """With `process`, which runs on the host, no round may be pending."""
        count, lengths, runs = self._policy.next(), self.lengths, self.lengths < self.limits
        if count and self._is_behind:
            if self.pending:  # it has to know the lengths
                return
            self._drafter.catch_up(self._tokens, self._drafted, lengths * runs, self._calls)
        self._is_behind = self._drafter.lags and not count
        self._policy.begin(count)
        ends = np.where(runs, self.furthest + count + 1, lengths)
        self._make_room()
        self.target.reserve(lengths - 1, ends - 1)
        self.target.send_tables()
        self._drafter.reserve(lengths, ends, count)
        self.choice.draw_noise(count, self._has_q)
        if process is None:
            result = self._run(count, partial(self._round, count))
        else:
            logits = self._run(count, partial(self._check_for_host, count))
            accept = partial(self._accept_on_host, *process(logits, self._tokens))
            result = Graph(None).run(accept, self._kernels, self._calls)
        done = torch.cuda.Event() if result.is_cuda else None
        self.pending.append(_Round(count, result.to("cpu", non_blocking=True), done))
        if done:
            done.record()

    def read(self) -> dict[int, list[int]]:
        """The new tokens of each row that ran in the oldest pending round. -1 is a failed draw."""
        count, result, done = self.pending.popleft()
        if done:
            done.synchronize()
        rows, columns = np.flatnonzero(self.lengths < self.limits).tolist(), result.T.tolist()
        found = {row: columns[row][: columns[row][-1] + 1 if count else 1] for row in rows}
        left = (self.limits - self.lengths).tolist()
        self._policy.record(count, [len(tokens) - 1 for tokens in found.values()])
        for row, tokens in found.items():
            self.lengths[row] += len(tokens)
        self._drafted = self.lengths.copy() if count else self._drafted
        self._checks.update(min(len(found[row]), left[row]) for row in rows if count)
        return found

    def _make_room(self) -> None:
        """For two rounds more than the host knows of, even in a row that has ended."""
        length = int(self.lengths.max()) + 2 * (self._drafter.most + 1)
        width = max(1 << (length - 1).bit_length(), _FEWEST_TOKENS)
        self._tokens = self._workspace.tensor("tokens", torch.int64, len(self.lengths), width)

    def _run(self, count: int, work: Callable[[Launch], torch.Tensor]) -> torch.Tensor:
        return self._workspace.graphs[count].run(work, self._kernels, self._calls)

    def _round(self, count: int, launch: Launch) -> torch.Tensor:
        lengths = self._running_lengths()
        drafts, hidden, logits = self._check(launch, lengths, count)
        logits = self.choice.banned(logits, lengths)
        return self._accept(launch, lengths, drafts, hidden, logits, self.choice.rule.filters)

    def _check(self, launch: Launch, lengths: torch.Tensor, count: int) -> tuple[Any, Any, Any]:
        def choose(logits: torch.Tensor, index: int) -> Any:
            is_usual = logits.dtype == self.target.model.dtype  # an assistant may have another
            return self.choice.draft(launch, logits if is_usual else logits.float(), index, lengths)

        ids = last_tokens(self._tokens, lengths, 1)
        if count:
            own = partial(_of_drafter, launch)
            ids = torch.cat([ids, self._drafter.draft(own, self._tokens, lengths, count, choose)])
        hidden = self.target.forward(launch, ids, lengths)
        logits = self.target.logits(launch, hidden.flatten(0, 1))
        return ids[1:], hidden, logits.unflatten(0, ids.shape)

    def _accept(
        self, launch: Launch, lengths: Any, drafts: Any, hidden: Any, scores: Any, filters: Any
    ) -> torch.Tensor:
        chosen = self.choice.choose(launch, scores, drafts, self._has_q, filters)
        accepted, tokens = self.choice.accepted(launch, drafts, chosen), chosen.clamp(min=0)
        self._drafter.follow(partial(_of_drafter, launch), hidden, tokens, lengths, accepted)
        self._tokens.T.scatter_(0, self._places(len(tokens)), tokens)
        if not len(drafts):
            self._lengths.add_(lengths > 0)
            return chosen
        self._lengths.addcmul_(accepted + 1, lengths > 0)
        return torch.cat([chosen, accepted[None]])

    def _check_for_host(self, count: int, launch: Launch) -> Any:
        """What the acceptance needs is left outside the graph's pool."""
        drafts, hidden, logits = self._check(launch, self._running_lengths(), count)
        self._tokens.T.scatter_(0, self._places(count), drafts)
        self._checked[: count + 1] = hidden
        return logits

    def _accept_on_host(self, scores: Any, filters: Any, launch: Launch) -> torch.Tensor:
        lengths, hidden = self._running_lengths(), self._checked[: len(scores)]
        drafts = self._tokens.T.gather(0, self._places(len(scores) - 1))
        scores = self.choice.banned(scores, lengths)
        return self._accept(launch, lengths, drafts, hidden, scores, filters)

    @property
    def _checked(self) -> torch.Tensor:
        model = self.target.model
        shape = (self._drafter.most + 1, len(self.lengths), model.decoder.head.k)
        return self._workspace.tensor("checked", model.dtype, *shape)

    def _running_lengths(self) -> Any:
        return self._lengths.where(self._lengths < self._limits, _ENDED)

    def _places(self, count: int) -> Any:
        first = self._lengths[None]
        return first if count == 1 else first + self._workspace.arange(count)[:, None]


def _of_drafter(launch: Launch, wanted: str, /, *arguments: Any, **keywords: Any) -> Any:
    return launch(_OF_DRAFTER + wanted, *arguments, **keywords)
