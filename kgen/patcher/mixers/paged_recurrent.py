"""A recurrent mixer whose sequences each have one page, which is a slot of its kernels."""

from typing import Any

import torch

from ..kernels import Launch
from ..paged_batch import WHOLE, PagedBatch, Paging
from ..state.recurrent import RecurrentState
from . import Settings
from .paged import PagedMixer, Pages
from .recurrent import RecurrentMixer

_SLOTS = Paging(WHOLE)


class Paged(PagedMixer):
    base = RecurrentMixer

    def paging(self, settings: Settings) -> Paging:
        return _SLOTS

    def new_pages(self, count: int, like: torch.Tensor) -> Pages:
        """No step is ever taken back, so one copy of the state is enough."""
        inputs = like.new_empty(count, self.mixer.taps, self.mixer.channels)
        shapes = filter(None, [self.mixer.state_shape])
        return Pages(inputs, *(like.new_empty(count, 1, *s, dtype=torch.float32) for s in shapes))

    def mix(self, launch: Launch, module: Any, x: Any, pages: Pages, batch: PagedBatch) -> Any:
        held = (*pages.tensors, batch.page_tables[_SLOTS].flatten(), batch.lengths)
        kernel, weights = self.mixer.kernel, self.mixer.weights(module)
        if batch.starts is None:
            return launch(kernel, x, *held, *weights)
        places, options = (
            (batch.starts[:-1], batch.starts.diff()),
            self.mixer.prefill_options(module),
        )
        return launch(kernel, x, *held, *places, *weights, **options, entry_point="prefill")

    def unpaged(self, pages: Pages, table: Any, lengths: Any, length: int) -> RecurrentState:
        (inputs, *states), slots, taps = pages.tensors, table[:, 0], self.mixer.taps
        state: RecurrentState = self.mixer.new_state(len(table), 0, inputs)
        for age, row in zip(range(taps, 0, -1), state.rows(length, taps), strict=True):
            found = inputs[slots, (lengths - age) % taps]
            state.tensors[0][:, row] = found.where((lengths >= age)[:, None], 0)
        for own, each in zip(state.after(length), states, strict=True):
            own.copy_(each[slots, 0].where((slots >= 0)[:, None, None, None], 0))
        return state
