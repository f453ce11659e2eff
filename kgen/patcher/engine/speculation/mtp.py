"""Drafts from a checkpoint's own layer for multi-token prediction (MTP).

The layer takes the target's hidden state of one token with the embedding of the next, and predicts
the token after that. For further drafts it takes its own hidden state, as in vLLM.
"""

from collections import Counter
from typing import Any

import numpy as np
import torch

from ...kernels import Launch, launcher
from ...linear.projection import Projection
from ...norm import RMSNorm
from ...parts import Binder, Part
from .. import Snapshot
from ..paged.runner import PagedDecoder, to_device
from .drafter import Choose, Drafter
from .model import PagedModel, packed
from .workspace import Workspace


class Fusion(Part):
    """`eh_proj(cat(enorm(embedding), hnorm(hidden)))`, where `hidden` has had its final norm."""

    def bind(self, binder: Binder) -> None:
        self._norm = binder["enorm"].kernel(**binder["enorm"].bind(RMSNorm).entry)  # all are alike
        self._projection = Projection(binder, "eh_proj")

    def forward(self, launch: Launch, module: Any, embedded: Any, hidden: Any, norm: Any) -> Any:
        hidden = launch(self._norm, hidden, norm)
        pairs = ((embedded, module.enorm), (hidden, module.hnorm))
        joined = torch.cat([launch(self._norm, x, each.weight) for x, each in pairs], -1)
        return self._projection(launch, module, joined)


class MultiTokenPrediction(Drafter):
    """Its `model` has that one layer, the target's embedding and head, and a `fusion`."""

    reads_prompt = lags = True
    longest_pause = 64
    model: Snapshot

    def __init__(
        self, model: Snapshot, paged: PagedDecoder, fusion: Fusion, key: object, most: int
    ) -> None:
        self.model, self._paged, self._fusion, self.key, self.most = model, paged, fusion, key, most

    def open(self, workspace: Workspace, target: PagedModel, lengths: Any) -> None:
        self._target = target
        self._own = PagedModel("drafter", self.model, self._paged, workspace, 0)
        self._own.open(lengths)
        shape = (len(lengths), self.model.decoder.head.k)
        self._hidden = workspace.tensor("hidden", self.model.dtype, *shape).zero_()
        # The target's hidden state at each length that a round without drafts began with.
        self._skipped = workspace.tensor("skipped", self.model.dtype, self.longest_pause, *shape)
        self._prompts = lengths.copy()

    def read(self, tokens: Any, starts: Any, ends: Any, hidden: Any, calls: Counter[str]) -> None:
        launch = launcher(self.model.kernels, lambda name: calls.update([name]))
        x = self._inputs(launch, packed(tokens, starts + 1, ends + 1), hidden, self._target.model)
        rows = to_device(np.flatnonzero(starts < ends), tokens.device)
        self._hidden[rows] = self._own.prefill(x, starts, ends, calls, whole=False)

    def catch_up(self, tokens: Any, starts: Any, ends: Any, calls: Counter[str]) -> None:
        starts = np.maximum(starts, self._prompts)
        if spans := [
            np.arange(*each) for each in zip(starts, ends, strict=True) if each[0] < each[1]
        ]:
            rows = np.repeat(np.flatnonzero(starts < ends), [*map(len, spans)])
            places = np.stack([np.concatenate(spans) % self.longest_pause, rows])
            hidden = self._skipped[tuple(to_device(places, tokens.device))]
            self.read(tokens, starts - 1, ends - 1, hidden, calls)

    def reserve(self, starts: Any, ends: Any, count: int) -> None:
        if count:
            self._own.reserve(starts - 1, ends - 1)
            self._own.send_tables()

    def draft(self, launch: Launch, tokens: Any, lengths: Any, count: int, choose: Choose) -> Any:
        drafts, hidden = list[torch.Tensor](), self._hidden
        for index in range(count):
            if drafts:
                x = self._inputs(launch, drafts[-1], hidden, self.model)
                hidden = self._own.forward(launch, x[None], lengths + (index - 1))[0]
            drafts.append(choose(self._own.logits(launch, hidden), index))
        return torch.stack(drafts)

    def follow(self, launch: Launch, hidden: Any, chosen: Any, lengths: Any, accepted: Any) -> None:
        if len(chosen) == 1:
            places = (lengths % self.longest_pause)[None, :, None].expand_as(hidden)
            self._skipped.scatter_(0, places, hidden)
        else:
            x = self._inputs(launch, chosen, hidden, self._target.model)
            keep_accepted(self._own.forward(launch, x, lengths), accepted, self._hidden)

    def _inputs(self, launch: Launch, ids: Any, hidden: Any, source: Snapshot) -> Any:
        embedded, fusion = self.model.embedding(ids), self.model.module.fusion
        return self._fusion.forward(launch, fusion, embedded, hidden, source.like)


def keep_accepted(hidden: torch.Tensor, accepted: torch.Tensor, out: torch.Tensor) -> None:
    """Of `[position, row, width]`, each row's at its last accepted draft."""
    torch.gather(hidden, 0, accepted[None, :, None].expand(1, *out.shape), out=out[None])
