"""A paged KV cache, which is `[pages, tokens, heads, head_dim]`."""

from typing import Any

import torch

from ..paged_batch import PagedBatch, Paging
from ..state.kv_cache import KVCache
from . import Settings
from .paged import PagedMixer, Pages

PAGE_SIZE = 128
LONG_PROMPT = 1024  # from here on, torch's attention gains more than it takes to plan for a shape


class PagedKV(PagedMixer):
    def __init__(self, mixer: Any) -> None:
        super().__init__(mixer)
        self.size = PAGE_SIZE

    def paging(self, settings: Settings) -> Paging:
        return Paging(self.size, settings.window)

    def new_pages(self, count: int, like: torch.Tensor, undone: int) -> Pages:
        shape = (count, self.size, self.mixer.counts[1])
        return Pages(*(like.new_empty(*shape, width) for width in self.mixer.cache_widths))

    def store(self, pages: Pages, table: Any, batch: PagedBatch, *tokens: torch.Tensor) -> None:
        place = table[batch.rows, batch.positions // self.size], batch.positions % self.size
        for cache, new in zip(pages.tensors, tokens, strict=True):
            _as_words(cache)[place] = _as_words(new)

    def unpaged(self, pages: Pages, table: Any, lengths: torch.Tensor, length: int) -> KVCache:
        state: KVCache = self.mixer.new_state(len(table), length, pages.tensors[0])
        position = torch.arange(length, device=table.device) + (lengths[:, None] - length)
        page = table.gather(1, position.clamp(min=0) // self.size).where(position >= 0, -1)
        for own, cache in zip(state.tensors, pages.tensors, strict=True):
            tokens = cache[page, position % self.size].masked_fill_(page[..., None, None] < 0, 0)
            own.copy_(tokens.transpose(1, 2))
        return state


def _as_words(heads: torch.Tensor) -> torch.Tensor:
    """torch's indexing moves one element for each thread."""
    return heads.view(torch.int64) if heads.shape[-1] * heads.itemsize % 8 == 0 else heads
