"""transformers' logits processors, for each position of a check."""

import math
from typing import Any

import torch
import torch.nn.functional as F

from ...engine.speculation.choice import Rule
from ..generation.callbacks import stock_name
from ..generation.sampler import Sampler, shortest_length

# These count their calls, and so cannot see a position twice.
_STATEFUL = (
    "SynthIDTextWatermarkLogitsProcessor",
    "UnbatchedClassifierFreeGuidanceLogitsProcessor",
)
_MOST_ROWS = 4  # the host calls them for each position of each


class Processors(Sampler):
    def __init__(self, sampler: Sampler) -> None:
        vars(self).update(vars(sampler))
        self.kept: list[tuple[torch.Tensor, torch.Tensor]] = []  # logits and scores, by position

    @property
    def need_the_host(self) -> bool:
        return bool(self._processors) or self.scores is not None or self.logits is not None

    @property
    def filters(self) -> dict[str, Any]:
        return {name: getattr(each, name) for name, each in self._filters.items()}

    @property
    def shortest(self) -> int:
        """The length before which the rule's tokens are banned."""
        return max((shortest_length(processor) for processor, _ in self._bans), default=0)

    def rule(self, kernel: str, vocabulary: int) -> Rule:
        """It takes over the minimum lengths only if they ban the same tokens."""
        if len({frozenset(tokens) for _, tokens in self._bans}) > 1:
            self._processors.extend(processor for processor, _ in self._bans)
            self._bans = []
        banned = {token for _, tokens in self._bans for token in tokens if 0 <= token < vocabulary}
        return Rule(kernel, self._samples, self.filters, tuple(sorted(banned)))

    def obstacle(self, rows: int) -> str | None:
        for name in set(_STATEFUL).intersection(map(stock_name, self._processors)):
            return f"it has a {name}"
        is_slow = self._processors and rows > _MOST_ROWS
        return f"it has logits processors and more than {_MOST_ROWS} rows" if is_slow else None

    def apply(self, logits: torch.Tensor, texts: dict[int, torch.Tensor]) -> torch.Tensor:
        """`texts` has each row that runs, with its drafts at the end."""
        if not self.need_the_host:
            return logits
        scores, self.kept = logits.to(torch.float32, copy=True), []
        count, rows, width = scores.shape
        for row, text in texts.items():
            for index, own in enumerate(scores[:, row]):
                # Some know a row by its place in the batch, so it takes every place.
                ids = text[: len(text) - count + 1 + index].repeat(rows, 1)
                found = self._processors(ids, raw := own.repeat(rows, 1))
                self.kept.append((raw, found))
                own.copy_(F.pad(found[row], (0, width - found.shape[1]), value=-math.inf))
        return scores
