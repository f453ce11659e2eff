"""The record that says which sequence each packed token has, and where its past lies in pages."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

WHOLE = 2**30  # as the size of a page: a state that does not grow has one for each sequence


class Paging(NamedTuple):
    """Layers with an equal one share a page table."""

    size: int  # the tokens in a page
    window: int = 0  # those that one can see, or 0 for all


class PagedBatch(NamedTuple):
    page_tables: Mapping[Paging, torch.Tensor]  # [sequences, entries], with -1 for no page
    lengths: torch.Tensor  # with the new tokens; 0 for a row that only fills a graph's batch
    positions: torch.Tensor  # of each token
    rows: torch.Tensor  # each token's sequence
    starts: torch.Tensor | None = None  # [sequences + 1], unless each has one token
    lasts: torch.Tensor | None = None  # the tokens whose logits are wanted, if not all
    prompt_length: int = 0  # if all are whole prompts of this length
    host_lengths: Any = None  # `lengths` as an array, in a prefill
    # With drafts, each token has a row of its own: all sequences' first, then their second, and so
    # on. These are the `lengths` of each such step, and may be negative.
    steps: Sequence[torch.Tensor] = ()
    # By `Settings.positions`: values such as cos and sin, as `[tokens, ...]`.
    tables: Mapping[Hashable, list[torch.Tensor]] = {}

    def last_tokens(self, x: torch.Tensor) -> torch.Tensor:
        return x if self.lasts is None else x.index_select(0, self.lasts)
