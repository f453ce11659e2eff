"""A recurrent mixer whose sequences each have one page, which is a slot of its kernels."""

import json
from typing import Any

import torch

from ..kernels import Launch, request
from ..paged_batch import WHOLE, PagedBatch, Paging
from ..state.recurrent import RecurrentState
from . import Settings
from .paged import PagedMixer, Pages
from .recurrent import RecurrentMixer

_SLOTS = Paging(WHOLE)


class Paged(PagedMixer):
    base, checks_at_once = RecurrentMixer, True

    def __init__(self, mixer: RecurrentMixer) -> None:
        super().__init__(mixer)
        entry = json.loads(mixer.kernel)
        if mixer.has_steps:
            self._check = request(**entry, drafts=True)
        else:  # each step then reads what the kernel before it has written
            self._check = request(**{n: value for n, value in entry.items() if n != "early_loads"})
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
        if batch.steps:
            held = (*pages.tensors, slots[: len(batch.steps[0])])
            return self._steps(launch, x.unflatten(0, (len(batch.steps), -1)), held, batch, weights)
        held = (*pages.tensors, slots, batch.lengths)
        if batch.starts is None:
            return launch(kernel, x, *held, *weights)
        places = (batch.starts[:-1], batch.starts.diff())
        options = self.mixer.prefill_options(module)
        return launch(kernel, x, *held, *places, *weights, **options, entry_point="prefill")

    def _steps(self, launch: Launch, x: Any, held: Any, batch: PagedBatch, weights: Any) -> Any:
        """Each token leaves its own copy of the state."""
        if self.mixer.has_steps:
            y = launch(self._check, x, *held, batch.steps[0], *weights, entry_point="steps")
            return y.flatten(0, 1)
        steps = zip(x, batch.steps, strict=True)
        return torch.cat([launch(self._check, own, *held, n, *weights) for own, n in steps])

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
