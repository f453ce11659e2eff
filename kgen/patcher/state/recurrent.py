"""A recurrent mixer's state, and the last inputs of its short convolution."""

import torch

from . import State

_COPIES = 2  # a recurrent state cannot be cropped, so a step writes beside the one that it reads


class RecurrentState(State):
    """Token t's input lies in row t % ring, and the state after n tokens in copy n % copies.

    The ring has more rows than there are taps, so that the inputs before the last step remain.
    """

    def __init__(
        self, like: torch.Tensor, sequences: int, taps: int, channels: int, *shape: int
    ) -> None:
        self.taps, self.tensors = taps, (like.new_zeros(sequences, 2 * taps, channels),)
        if shape:
            self.tensors += (like.new_zeros(sequences, _COPIES, *shape, dtype=torch.float32),)
        self.slots = torch.arange(sequences, dtype=torch.int32, device=like.device)

    def rows(self, length: int, count: int) -> list[int]:
        """Of the last `count` of `length` tokens. Those before the first wrap around too."""
        return [token % (2 * self.taps) for token in range(length - count, length)]

    def after(self, length: int) -> list[torch.Tensor]:
        """The state after that many tokens, if it has one beside the ring."""
        return [each[:, length % _COPIES] for each in self.tensors[1:]]
