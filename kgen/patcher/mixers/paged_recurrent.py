"""A recurrent mixer whose sequences each have one page, which is a slot of its kernels."""

from typing import Any

import torch

from ..kernels import Launch
from ..paged_batch import WHOLE, PagedBatch, Paging
from ..state.recurrent import RecurrentState
from . import Settings
from .paged import PagedMixer, Pages, without_early_loads
from .recurrent import RecurrentMixer

_SLOTS = Paging(WHOLE)


class Paged(PagedMixer):
    base = RecurrentMixer

    def __init__(self, mixer: RecurrentMixer) -> None:
        super().__init__(mixer)
        self._check = without_early_loads(mixer.kernel)
        self.draft_kernels = {self._check: "the check of drafts"}

    def paging(self, settings: Settings) -> Paging:
        return _SLOTS

    def new_pages(self, count: int, like: torch.Tensor, undone: int) -> Pages:
        inputs = like.new_empty(count, self.mixer.taps + undone, self.mixer.channels)
        shapes = ((count, 1 + undone, *shape) for shape in filter(None, [self.mixer.state_shape]))
        return Pages(inputs, *(like.new_empty(shape, dtype=torch.float32) for shape in shapes))

    def mix(self, launch: Launch, module: Any, x: Any, pages: Pages, batch: PagedBatch) -> Any:
        slots = batch.page_tables[_SLOTS].flatten()
        kernel, weights = self.mixer.kernel, self.mixer.weights(module)
        if batch.steps:  # each leaves its own copy of the state
            outputs, held = [], (*pages.tensors, slots[: len(batch.steps[0])])
            for token, lengths in zip(x.chunk(len(batch.steps)), batch.steps, strict=True):
                outputs.append(launch(kernel, token, *held, lengths, *weights))
                kernel = self._check
            return torch.cat(outputs)
        held = (*pages.tensors, slots, batch.lengths)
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
            found = inputs[slots, (lengths - age) % inputs.shape[1]]
            state.tensors[0][:, row] = found.where((lengths >= age)[:, None], 0)
        for own, each in zip(state.after(length), states, strict=True):
            found = each[slots, lengths % each.shape[1]]
            own.copy_(found.where((slots >= 0)[:, None, None, None], 0))
        return state
