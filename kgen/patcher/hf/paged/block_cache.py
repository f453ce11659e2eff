"""The paged cache of transformers' continuous batching, with each block as several of our pages."""

from itertools import chain
from typing import Any

import numpy as np

from ...engine import Snapshot
from ...engine.paged.runner import PagedDecoder, Sequences
from ...mixers.paged import Pages
from ...paged_batch import Paging

_FEWEST_ENTRIES = 64  # of a page table, since each width has graphs of its own


def fallback_reason(model: Snapshot, paged: PagedDecoder, settings: Any) -> str | None:
    """Why no cache of these settings would serve this model."""
    if model.dtype != model.like.dtype or model.group is not None:
        return "continuous batching takes no kernels under autocast or on shards"
    paging, *others = {m.paging(own[2]) for m, own in zip(paged.mixers, model.mixers, strict=True)}
    if others or paging.window or any(mixer.kind != "attention" for mixer, *_ in model.mixers):
        return "continuous batching takes kernels only where all layers have full attention"
    size = getattr(settings, "page_size", None) or settings.block_size
    return f"its blocks are no multiple of {paging.size} tokens" if size % paging.size else None


def read(cache: Any, model: Snapshot, paged: PagedDecoder) -> "BlockCache | str":
    try:
        blocks = BlockCache(cache, paged.mixers[0].paging(model.mixers[0][2]), len(paged.mixers))
    except (AttributeError, ValueError):
        return "this release of transformers has another paged cache"
    for mixer, state in zip(paged.mixers, blocks.states, strict=True):
        own = mixer.new_pages(0, model.like, undone=0).tensors[0]
        if any((t.shape[1:], t.dtype) != (own.shape[1:], own.dtype) for t in state.tensors):
            return "its cache is not in the shape that its layers write"
    return blocks


class BlockCache:
    def __init__(self, cache: Any, paging: Paging, layers: int) -> None:
        if hasattr(cache, "cache_allocators"):  # a block then has all layers' keys and values
            (allocator,) = cache.cache_allocators.values()
            size, stride = allocator.tokens_per_page, allocator.block_physical_stride
            pairs = [allocator.get_cache_for_block_table(layer) for layer in range(layers)]
        else:
            (allocator,) = cache.group_cache_managers
            size = stride = cache.block_size
            pairs = list(zip(cache.key_cache, cache.value_cache, strict=True))
        self._allocator, self._paging = allocator, paging
        self._pages, self._stride = np.arange(size // paging.size), stride // paging.size
        self.states = [Pages(*(t.view(-1, paging.size, *t.shape[-2:]) for t in p)) for p in pairs]
        self.address = self.states[0].tensors[0].data_ptr()

    @property
    def has_moved(self) -> bool:
        return self.states[0].tensors[0].data_ptr() != self.address

    def sequences(self, requests: Any, counts: Any) -> Sequences:
        """Before transformers moves each request's position past its new tokens."""
        lists = [self._allocator.block_table[each.state.request_id] for each in requests]
        sizes = np.array([*map(len, lists)])
        least = -(-_FEWEST_ENTRIES // len(self._pages))
        blocks = np.full((len(lists), max(1 << int(sizes.max() - 1).bit_length(), least)), -1)
        blocks[np.arange(blocks.shape[1]) < sizes[:, None]] = [*chain.from_iterable(lists)]
        table = (blocks[..., None] * self._stride + self._pages).reshape(len(lists), -1)
        lengths = counts + [each.state.position_offset for each in requests]
        return Sequences(lengths, {self._paging: table.clip(min=-1)})
