"""How the drafts and the target's tokens are chosen, so that the output is the target's own."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from ...kernels import Launch
from ..graphs import CAPTURE_LOCK
from .workspace import Workspace


class Rule(NamedTuple):
    """A graph holds these."""

    kernel: str
    samples: bool
    filters: Mapping[str, Any]  # the kernel's
    banned: tuple[int, ...] = ()  # tokens that a row cannot choose before its shortest length


class Choice:
    """Its tensors are `[position, row, ...]`, from the first token that is not known yet."""

    def __init__(self, rule: Rule, workspace: Workspace, shape: tuple[int, int, int]) -> None:
        """`shape` is that of the logits of the longest check."""
        self.rule, self._workspace, self._shape = rule, workspace, shape
        self.shortest = workspace.tensor("shortest", torch.int64, shape[1])

    def draw_noise(self, count: int, has_q: bool) -> None:
        """For a round of `count` drafts. A graph that drew it could not take the lock."""
        if self.rule.samples:
            parts = [self._tensor("noise")[: count + 1]]
            with CAPTURE_LOCK:
                for noise in parts + [self._tensor("draft noise")[:count]] * has_q:
                    noise.exponential_()
                if has_q:
                    self._uniform.uniform_()

    def draft(self, launch: Launch, logits: Any, index: int, lengths: torch.Tensor) -> Any:
        """Any token will do, if it was drawn from the q that is kept for it."""
        logits = self.banned(logits[None], lengths + index)[0]
        if self.rule.samples:
            q = launch(self.rule.kernel, logits, **self.rule.filters, entry_point="probabilities")
            q = torch.nan_to_num(q, 1 / q.shape[1], out=self._tensor("q")[index])
            logits = q / self._tensor("draft noise")[index]
        return launch(self.rule.kernel, logits, entry_point="greedy")

    def banned(self, logits: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        if self.rule.banned:
            is_early = lengths + self._workspace.arange(len(logits))[:, None] < self.shortest
            for token in self.rule.banned:
                logits[..., token].masked_fill_(is_early, -math.inf)
        return logits

    def choose(
        self, launch: Launch, logits: Any, drafts: Any, has_q: bool, filters: Mapping[str, Any]
    ) -> torch.Tensor:
        """Each position's token, as if all drafts before it were accepted."""
        kernel, count = self.rule.kernel, len(logits)
        if not self.rule.samples:
            tokens: torch.Tensor = launch(kernel, logits, entry_point="greedy")
        elif not (has_q and len(drafts)):  # a certain draft is accepted as often as it is drawn
            tokens = launch(kernel, logits, self._tensor("noise")[:count], **filters)
        else:
            p = launch(kernel, logits, **filters, entry_point="probabilities")
            drafts = torch.cat([drafts, drafts.new_full((1, drafts.shape[1]), -1)])
            q, noise = (self._tensor(name)[:count] for name in ("q", "noise"))
            tokens = launch(
                kernel, p, q, drafts, self._uniform[:count], noise, entry_point="resample"
            )
        return tokens

    def accepted(self, launch: Launch, drafts: torch.Tensor, tokens: torch.Tensor) -> Any:
        if not len(drafts):
            return self._workspace.tensor("zeros", torch.int64, tokens.shape[1])
        return launch(self.rule.kernel, drafts, tokens, entry_point="accepted")

    @property
    def _uniform(self) -> torch.Tensor:
        return self._workspace.tensor("uniform", torch.float32, *self._shape[:2])

    def _tensor(self, name: str) -> torch.Tensor:
        return self._workspace.tensor(name, torch.float32, *self._shape)
