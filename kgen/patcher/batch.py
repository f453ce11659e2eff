"""The record that says which sequence and position each packed token of a forward has.

A prefill and a decode step run the same forward, and differ only in this.
"""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

import torch


class Past(NamedTuple):
    """Where each sequence goes on from what its state holds."""

    lengths: torch.Tensor  # with the new tokens
    starts: Mapping[int, torch.Tensor]  # by window: the first token that it sees
    entries: torch.Tensor  # its first new token's row in the flattened tables


class Batch(NamedTuple):
    sequences: int
    tokens: int  # of each sequence, which lie side by side
    # By `Settings.positions`: values such as cos and sin, as `[sequences, positions, ...]`.
    tables: dict[Hashable, list[torch.Tensor]]
    past: Past | None = None  # None if the sequences begin here
    counts: torch.Tensor | None = None  # of each one's tokens before any padding, in a prefill
    is_padding: torch.Tensor | None = None  # for each of the final tokens, if some may follow it

    def clear_padding(self, x: torch.Tensor) -> None:
        """In `[sequences, tokens, ...]`. Attention gives it a weight of 0, but 0 * inf is NaN."""
        if self.is_padding is not None:
            x[:, -len(self.is_padding) :].masked_fill_(self.is_padding[:, None], 0)

    def last_tokens(self, x: torch.Tensor) -> torch.Tensor:
        if self.counts is None:
            return x
        return x.view(self.sequences, self.tokens, -1)[:, self.counts[:1] - 1].flatten(1)
