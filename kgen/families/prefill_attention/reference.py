"""The attention of packed new tokens in torch."""

import math
from typing import Any

import torch
import torch.nn.functional as F

from kgen.kit.tensors import widen

_QUERIES_AT_ONCE = 512


class Reference:
    """The definition. It rounds the softmax's weights to the queries' dtype."""

    def __init__(self, weight_scale: float = 1.0) -> None:
        self._weight_scale = weight_scale

    def rounded_otherwise(self) -> list["Reference"]:
        """Weights are rounded relative to the largest so far, which depends on the blocks."""
        return [Reference(scale) for scale in (0.61, 0.73, 0.87)]

    def run(self, q: Any, *arguments: Any, window: int = 0, soft_cap: float = 0.0) -> Any:
        k_cache, v_cache, page_table, lengths, starts, *sinks, scale = arguments
        out, starts = torch.zeros_like(q), starts.clamp(0, len(q)).tolist()
        for pages, length, start, end in zip(page_table, lengths, starts, starts[1:], strict=False):
            keys, values = (_tokens(cache, pages, int(length)) for cache in (k_cache, v_cache))
            for first in range(start, end, _QUERIES_AT_ONCE):
                rows = torch.arange(first, min(first + _QUERIES_AT_ONCE, end), device=q.device)
                age = (rows + len(keys) - end)[:, None] - torch.arange(len(keys), device=q.device)
                is_seen = (age >= 0) & (age < (window or 2**30))
                out[rows] = self._attend(q[rows], keys, values, is_seen, scale, soft_cap, *sinks)
        return out

    def _attend(
        self, q: Any, keys: Any, values: Any, is_seen: Any, scale: float, cap: float, *sinks: Any
    ) -> Any:
        groups = widen(q).unflatten(1, (keys.shape[1], -1))
        logits = torch.einsum("qhgd,thd->hgqt", groups, widen(keys)) * scale
        logits = (cap * torch.tanh(logits / cap) if cap else logits).where(is_seen, -math.inf)
        for sink in sinks:
            column = widen(sink).view(len(logits), -1, 1, 1).expand(-1, -1, len(q), 1)
            logits, values = torch.cat([logits, column], -1), F.pad(values, (0, 0, 0, 0, 0, 1))
        weights = (logits - F.pad(logits, (0, 1), value=-3e38).amax(-1, keepdim=True)).exp()
        total = weights.sum(-1, keepdim=True)
        weights = widen((weights * self._weight_scale).to(q.dtype)) / self._weight_scale
        out = torch.einsum("hgqt,thd->hgqd", weights, widen(values)) / total.where(total != 0, 1.0)
        return out.permute(2, 0, 1, 3).flatten(1, 2).to(q.dtype)


class Builtin:
    """torch's own, on whole prompts of one length. It reads the cache as if it had no pages."""

    def run(self, q: Any, k_cache: Any, v_cache: Any, page_table: Any, *others: Any) -> Any:
        q = q.unflatten(0, (len(page_table), -1))
        k, v = (c.view(len(q), -1, *c.shape[2:])[:, : q.shape[1]] for c in (k_cache, v_cache))
        q, k, v = (each.transpose(1, 2) for each in (q, k, v))
        options = {"is_causal": True, "scale": others[-1], "enable_gqa": True}
        return F.scaled_dot_product_attention(q, k, v, **options)


def _tokens(cache: torch.Tensor, pages: torch.Tensor, length: int) -> torch.Tensor:
    exists = (pages >= 0) & (pages < len(cache))
    found = cache.new_zeros(len(pages), *cache.shape[1:])
    found[exists] = cache[pages[exists]]
    return found.flatten(0, 1)[: max(length, 0)]
