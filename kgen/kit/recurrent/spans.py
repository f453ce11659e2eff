"""Each sequence's rows and its past, for a reference in torch."""

from collections.abc import Iterator
from typing import NamedTuple

import torch


class Span(NamedTuple):
    slot: int
    past: int
    length: int  # with the new tokens
    rows: slice

    def window(self, conv_state: torch.Tensor, inputs: torch.Tensor, taps: int) -> torch.Tensor:
        """The new inputs after `taps - 1` earlier ones. They also go into the ring."""
        slot, past, length, ring = self.slot, self.past, self.length, conv_state.shape[1]
        old = conv_state[slot, [token % ring for token in range(past - taps + 1, past)]]
        old[: max(taps - 1 - past, 0)] = 0
        for token in range(max(past, length - ring), length):
            conv_state[slot, token % ring] = inputs[token - past]
        return torch.cat([old, inputs])

    def state(self, states: torch.Tensor) -> torch.Tensor:
        """Before the new tokens."""
        found = states[self.slot, self.past % states.shape[1]]
        return found if self.past else torch.zeros_like(found)


def spans(slot_count: int, *indices: torch.Tensor) -> Iterator[Span]:
    """From slots and lengths, and in a prefill also starts and counts."""
    slots, lengths, *places = (each.tolist() for each in indices)
    starts, counts = places or (range(len(slots)), [1] * len(slots))
    for slot, length, start, count in zip(slots, lengths, starts, counts, strict=True):
        if 0 <= slot < slot_count and 0 < count <= length:
            yield Span(slot, length - count, length, slice(start, start + count))
