"""Attention over a paged KV cache, which is `[pages, tokens, heads, head_dim]`."""

import json
from typing import Any

import torch
import torch.nn.functional as F

from ..kernels import Launch, request
from ..paged_batch import PagedBatch, Paging
from ..state.kv_cache import KVCache
from . import Settings
from .attention import Attention
from .paged import PagedMixer, Pages

PAGE_SIZE = 128
_LONG_PROMPT = 1024  # from here on, torch's attention gains more than it takes to plan for a shape


class Paged(PagedMixer):
    base = Attention

    def __init__(self, mixer: Attention) -> None:
        super().__init__(mixer)
        entry, self._size = json.loads(mixer.step), PAGE_SIZE
        sizes = {name: entry[name] for name in ("heads", "kv_heads", "head_dim")}
        self._step = request(**entry, page_size=PAGE_SIZE, page_table=True)
        self._prefill = request("prefill_attention", **sizes, page_size=PAGE_SIZE)
        self.kernels = {self._step: "a step of many sequences", self._prefill: "their prefill"}

    def paging(self, settings: Settings) -> Paging:
        return Paging(self._size, settings.window)

    def new_pages(self, count: int, like: torch.Tensor) -> Pages:
        shape = (count, self._size, self.mixer.counts[1], self.mixer.head_dim)
        return Pages(like.new_empty(shape), like.new_empty(shape))

    def mix(self, launch: Launch, module: Any, qkv: Any, pages: Pages, batch: PagedBatch) -> Any:
        mixer, settings = self.mixer, self.mixer.settings(module)
        table, tables = batch.page_tables[self.paging(settings)], batch.tables[settings.positions]
        held = (*pages.tensors, table, batch.lengths)
        options = {"window": settings.window, "soft_cap": settings.soft_cap}
        if batch.starts is None:
            turn = (batch.rows, *tables, *mixer.weights(module))
            return launch(self._step, qkv, *held, *turn, module.scaling, **options)[0].flatten(1)

        (q, k, v), (cos, sin, *scales) = mixer.heads(qkv[None]), (each[None] for each in tables)
        q, k = mixer.rotated(launch, module, q, k, cos, sin)
        q = q * scales[0][..., None, None].to(q.dtype) if scales else q
        place = table[batch.rows, batch.positions // self._size], batch.positions % self._size
        for cache, new in zip(pages.tensors, (k, v), strict=True):
            _as_words(cache)[place] = _as_words(new[0])
        if (length := batch.prompt_length) >= _LONG_PROMPT and mixer.can_prefill(settings, length):
            q, k, v = (each[0].unflatten(0, (-1, length)).transpose(1, 2) for each in (q, k, v))
            causal = {"is_causal": True, "scale": module.scaling, "enable_gqa": True}
            y = F.scaled_dot_product_attention(q, k, v, **causal).transpose(1, 2).flatten(0, 1)
        else:
            y = launch(self._prefill, q[0], *held, batch.starts, module.scaling, **options)
        return mixer.gated(y[None], qkv[None])[0].flatten(1)

    def unpaged(self, pages: Pages, table: Any, lengths: torch.Tensor, length: int) -> KVCache:
        state: KVCache = self.mixer.new_state(len(table), length, pages.tensors[0])
        position = torch.arange(length, device=table.device) + (lengths[:, None] - length)
        page = table.gather(1, position.clamp(min=0) // self._size).where(position >= 0, -1)
        for own, cache in zip(state.tensors, pages.tensors, strict=True):
            tokens = cache[page, position % self._size].masked_fill_(page[..., None, None] < 0, 0)
            own.copy_(tokens.transpose(1, 2))
        return state


def _as_words(heads: torch.Tensor) -> torch.Tensor:
    """torch's indexing moves one element for each thread."""
    return heads.view(torch.int64) if heads.shape[-1] * heads.itemsize % 8 == 0 else heads
