"""A layer's keys and values, as `[sequences, heads, slots, head_dim]`."""

from collections.abc import Sequence

import torch

from . import State


class KVCache(State):
    """Token t lies in slot t % slots, so with as many slots as a window it is a ring buffer."""

    def __init__(
        self, like: torch.Tensor, shape: tuple[int, int, int], widths: Sequence[int]
    ) -> None:
        self.tensors, self.slots = tuple(like.new_empty(*shape, n) for n in widths), shape[2]

    def begin(self, keys: torch.Tensor, values: torch.Tensor) -> None:
        """With the first tokens. Any that have no slot are padding."""
        count = min(self.slots, keys.shape[2])
        for held, new in zip(self.tensors, (keys, values), strict=True):
            held.narrow(2, 0, count).copy_(new.narrow(2, 0, count))

    def last(self, held: torch.Tensor, length: int, count: int) -> list[torch.Tensor]:
        """Views of the last `count` of `length` tokens in one of its tensors, in order."""
        start = (length - count) % self.slots
        if (wrapped := start + count - self.slots) <= 0:
            return [held.narrow(2, start, count)]
        return [held[:, :, start:], held[:, :, :wrapped]]
