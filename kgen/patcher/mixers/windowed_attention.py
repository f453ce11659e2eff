"""Attention whose prefill needs a kernel of ours: for a window, sinks or the widest heads."""

import json
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from ..batch import Batch
from ..errors import UnsupportedError
from ..kernels import Entry, Launch
from ..linear import sharded
from ..norm import RMSNorm
from ..parts import Binder, tensor
from ..state.kv_cache import KVCache
from . import Settings
from .attention import Attention

_PAGE_SIZE = 128  # that of the paged cache, so that one kernel serves both
_WIDEST_FOR_TORCH = 256


@dataclass
class WindowedAttention(Attention):
    sinks: bool = False  # each head has a logit that joins its softmax

    def bind(self, binder: Binder, norm: RMSNorm | None, alpha: float | None) -> None:
        if sharded.ranks(binder) > 1:
            raise UnsupportedError("no kernel takes shards of its attention")
        self.bind_step(binder, norm, alpha)
        if self.has_state:
            entry, names = json.loads(self.step), ("heads", "kv_heads", "head_dim", "sinks")
            sizes = {name: entry[name] for name in names if name in entry} | {
                "page_size": _PAGE_SIZE
            }
            self._prefill_kernel = binder.kernel("prefill_attention", "a prefill", True, **sizes)

    def bind_step(self, binder: Binder, norm: RMSNorm | None, alpha: float | None) -> None:
        super().bind(binder, norm, alpha)

    def bind_rope(self, binder: Binder, hidden: int, heads: int, kv_heads: int) -> Entry:
        binder.claim(weights=["sinks"] * self.sinks)
        entry = super().bind_rope(binder, hidden, heads, kv_heads)
        return entry | ({"sinks": True} if self.sinks else {})

    def scoring(self, module: Any) -> list[Any]:
        return [*[tensor(module, "sinks")] * self.sinks, module.scaling]

    def cached(self, module: Any, heads: Any, cache: Any, keywords: dict[str, Any]) -> Any:
        keywords |= {"s_aux": module.sinks} if self.sinks else {}
        return super().cached(module, heads, cache, keywords)

    def can_prefill(self, settings: Settings, tokens: int) -> bool:
        return True

    def suits_torch(self, settings: Settings, tokens: int) -> bool:
        is_usual = not self.sinks and self.head_dim <= _WIDEST_FOR_TORCH
        return is_usual and super().suits_torch(settings, tokens)

    def attend(self, launch: Launch, module: Any, heads: Any, cache: KVCache, batch: Batch) -> Any:
        (q, k, v), settings, tokens = heads, self.settings(module), batch.tokens
        if self.suits_torch(settings, tokens):
            return super().attend(launch, module, heads, cache, batch)
        _keep_last(cache, k, v, batch.counts)
        # The new keys and values are the pages, in order.
        if padding := -tokens % _PAGE_SIZE:
            k, v = (F.pad(each, (0, 0, 0, 0, 0, padding)) for each in (k, v))
        k, v = (each.reshape(-1, _PAGE_SIZE, *each.shape[2:]) for each in (k, v))
        numbers = torch.arange(len(k) + 1, dtype=torch.int32, device=q.device)
        table, starts = numbers[:-1].view(len(q), -1), numbers[: len(q) + 1] * tokens
        places = (table, numbers.new_full((len(q),), tokens), starts, *self.scoring(module))
        options = {"window": settings.window, "soft_cap": settings.soft_cap}
        return launch(self._prefill_kernel, q.flatten(0, 1), k, v, *places, **options).view(q.shape)


def _keep_last(cache: KVCache, k: torch.Tensor, v: torch.Tensor, counts: Any) -> None:
    """Only the device knows how many of the tokens are padding."""
    if k.shape[1] > cache.slots:
        slots = torch.arange(cache.slots, device=k.device)
        last = slots + (counts[:1] - 1 - slots).clamp(min=0) // cache.slots * cache.slots
        k, v = k.index_select(1, last), v.index_select(1, last)
    cache.begin(k.transpose(1, 2), v.transpose(1, 2))
