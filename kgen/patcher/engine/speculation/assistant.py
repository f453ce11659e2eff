"""Drafts from a smaller model that has the target's vocabulary."""

from collections import Counter
from typing import Any

import numpy as np
import torch

from ...kernels import Launch
from .. import Snapshot
from ..paged.runner import PagedDecoder
from .drafter import Choose, Drafter, last_tokens
from .model import PagedModel, chunks, packed
from .workspace import Workspace


class Assistant(Drafter):
    """A round begins with the last two tokens, since its last draft never went through it."""

    lags = True
    model: Snapshot

    def __init__(self, model: Snapshot, paged: PagedDecoder, key: object, most: int) -> None:
        self.model, self._paged, self.key, self.most = model, paged, key, most

    def open(self, workspace: Workspace, target: PagedModel, lengths: Any) -> None:
        self._own = PagedModel("drafter", self.model, self._paged, workspace, self.most + 1)
        self._own.open(lengths)

    def catch_up(self, tokens: Any, starts: Any, ends: Any, calls: Counter[str]) -> None:
        for span in chunks(np.maximum(starts - 2, 0), ends - 2):
            self._own.prefill(packed(tokens, *span), *span, calls, whole=False)

    def reserve(self, starts: Any, ends: Any, count: int) -> None:
        if count:
            self._own.reserve(starts - 2, ends - 2)
            self._own.send_tables()

    def draft(self, launch: Launch, tokens: Any, lengths: Any, count: int, choose: Choose) -> Any:
        drafts, ids, firsts = [], last_tokens(tokens, lengths, 2), lengths - 1
        for index in range(count):
            hidden = self._own.forward(launch, ids, firsts)[-1]
            drafts.append(choose(self._own.logits(launch, hidden), index))
            ids, firsts = drafts[-1][None], lengths + (index + 1)
        return torch.stack(drafts)
