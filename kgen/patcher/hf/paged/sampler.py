"""Tokens for the whole batch, from the logits of some of its rows."""

from typing import Any

import torch

from ...engine.paged.scheduler import Logits
from ..generation.callbacks import stock_name
from ..generation.sampler import Sampler

_STATEFUL = ("SynthIDTextWatermarkLogitsProcessor",)


class PagedSampler(Sampler):
    """Each step draws the whole batch's noise, so no row's depends on which others run."""

    def __init__(self, sampler: Sampler) -> None:
        vars(self).update(vars(sampler))
        self._states: dict[int, torch.Tensor] = {}  # of torch's generator, by length
        self._draw: tuple[int, int, Any, bool] | None = None

    @property
    def has_state(self) -> bool:
        return any(stock_name(each) in _STATEFUL for each in self._processors)

    def choose_for(self, input_ids: torch.Tensor, logits: Logits, again: bool) -> torch.Tensor:
        """Other rows get any token. `again` says that some will need this step's noise later."""
        (rows, length), values = input_ids.shape, logits.values
        indices: Any = logits.indices
        if self._processors:  # they see all rows, in order
            values = values.new_zeros(rows, values.shape[1]).index_copy_(0, indices, values)
            indices = None
        self._draw = (rows, length, indices, again)
        tokens, self._draw = self.choose(input_ids, values), None
        return tokens if indices is None else tokens.new_zeros(rows).index_copy_(0, indices, tokens)

    def _noise(self, logits: torch.Tensor) -> torch.Tensor:
        if self._draw is None:
            return super()._noise(logits)
        (rows, length, indices, again), device, generator = self._draw, logits.device, None
        if length in self._states:  # one of its own, or other threads would draw numbers twice
            generator = torch.Generator(device).set_state(self._states[length])
        elif again:
            is_gpu = device.type == "cuda"
            self._states[length] = (
                torch.cuda.get_rng_state(device) if is_gpu else torch.get_rng_state()
            )
        noise = logits.new_empty(rows, logits.shape[1], dtype=torch.float32)
        noise.exponential_(generator=generator)
        return noise if indices is None else noise.index_select(0, indices)
