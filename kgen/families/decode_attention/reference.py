"""Decode attention in torch."""

import math
from typing import Any

import torch
import torch.nn.functional as F

from kgen.families.decode_attention.parameters import AttentionParameters
from kgen.families.rope.harness import normalized, rotated
from kgen.kit.tensors import widen


class Reference:
    """The definition. It rounds the query, the new key and the softmax's weights to their dtype."""

    def __init__(self, parameters: AttentionParameters, weight_scale: float = 1.0) -> None:
        self.parameters, self._weight_scale = parameters, weight_scale

    def rounded_otherwise(self) -> list["Reference"]:
        """Weights are rounded relative to the largest so far, which depends on the blocks."""
        return [type(self)(self.parameters, scale) for scale in (0.61, 0.73, 0.87)]

    def run(self, *arguments: Any, window: int = 0, soft_cap: float = 0.0) -> Any:
        given = dict(zip(self.parameters.signature.arguments, arguments, strict=False))
        q, gates, k, v = self._new_token(given)
        outs, lses = [q[:0]], [widen(q)[:0, :, 0]]
        for row in range(len(q)):
            place, has_last = self._tokens(given, row, window or 2**30)
            if self.parameters.append and has_last:
                last = tuple(index[-1:] if torch.is_tensor(index) else index for index in place)
                given["k_cache"][last], given["v_cache"][last] = k[row], v[row]
            scale = given["sm_scale"]
            if self.parameters.query_scales:
                scale = scale * given["query_scales"][given["positions"][row]]
            keys, values = given["k_cache"][place], given["v_cache"][place]
            out, lse = self._attend(q[row], keys, values, scale, soft_cap, given.get("sinks"))
            if gates is not None:
                out = out * gates[row].sigmoid()
            outs.append(out[None].to(q.dtype))
            lses.append(lse[None])
        return torch.cat(outs), torch.cat(lses)

    def _new_token(self, given: dict[str, Any]) -> tuple[Any, Any, Any, Any]:
        """Its query, gates, key and value."""
        p = self.parameters
        if not p.append:
            return self._prepared(given, given["q"], "q"), None, None, None
        heads, queries = given["qkv"].unflatten(1, (-1, p.head_dim)), p.query_width // p.head_dim
        counts = [queries, p.kv_heads, p.kv_heads * (not p.k_eq_v), p.heads * p.gates_last]
        q, k, v, gates = heads.split(counts, 1)
        q, gates = q.unflatten(1, (-1, 2)).unbind(2) if p.interleaves_gates else (q, gates)
        v = k if p.k_eq_v else v
        v = normalized(p, widen(v), None).to(v.dtype) if p.v_norm else v
        q, k = self._prepared(given, q, "q"), self._prepared(given, k, "k")
        return q, widen(gates) if p.output_gate else None, k, v

    def _prepared(self, given: dict[str, Any], heads: torch.Tensor, name: str) -> torch.Tensor:
        p, x = self.parameters, widen(heads)
        x = normalized(p, x, given.get(f"{name}_norm_weight")) if p.normalizes else x
        if p.rotates:
            x = rotated(p, x, *(given[table][given["positions"]] for table in ("cos", "sin")))
        return x.to(heads.dtype)

    def _tokens(self, given: dict[str, Any], row: int, window: int) -> tuple[Any, bool]:
        """An index of a cache that gives `[tokens, kv_heads, head_dim]`, and if the last exists."""
        p, cache = self.parameters, given["k_cache"]
        if not p.paged:
            capacity, end = cache.shape[2], max(int(given["lengths"][row]), 0)
            first = min(max(int(given["starts"][row]), end - window, end - capacity, 0), end)
            slots = torch.arange(first, end, device=cache.device) % max(capacity, 1)
            return (torch.full_like(slots, row), slice(None), slots), first < end
        if p.page_table:
            pages = given["page_table"][row]
            end = min(max(int(given["lengths"][row]), 0), len(pages) * p.page_size)
        else:
            pages = given["kv_indices"][given["kv_indptr"][row] : given["kv_indptr"][row + 1]]
            last = int(given["kv_last_page_len"][row]) if p.page_size > 1 else 1
            end = (len(pages) - 1) * p.page_size + last if len(pages) else 0
        tokens = torch.arange(max(end - window, 0), end, device=cache.device)
        pages = pages[tokens // p.page_size]
        exists = (pages >= 0) & (pages < len(cache))
        return (pages[exists], tokens[exists] % p.page_size), bool(exists[-1:].any())

    def _attend(
        self, q: torch.Tensor, keys: Any, values: Any, scale: Any, soft_cap: float, sinks: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        groups = widen(q).unflatten(0, (self.parameters.kv_heads, -1))
        logits = torch.einsum("hgd,thd->hgt", groups, widen(keys)) * scale
        if soft_cap:
            logits = soft_cap * torch.tanh(logits / soft_cap)
        if sinks is not None:
            logits = torch.cat([logits, widen(sinks).view(len(logits), -1, 1)], -1)
            values = F.pad(values, (0, 0, 0, 0, 0, 1))
        largest = F.pad(logits, (0, 1), value=-3e38).amax(-1, keepdim=True)
        weights = (logits - largest).exp()
        total = weights.sum(-1, keepdim=True)
        weights = widen((weights * self._weight_scale).to(q.dtype)) / self._weight_scale
        out = torch.einsum("hgt,thd->hgd", weights, widen(values)) / total.where(total != 0, 1.0)
        return out.flatten(0, 1), (largest + total.log()).flatten() / math.log(2)


class Builtin:
    """torch's own attention, on rows that are all full. It does none of the fused steps."""

    def __init__(self, parameters: AttentionParameters) -> None:
        self._parameters = parameters

    def run(self, q: torch.Tensor, *arguments: Any) -> torch.Tensor:
        p, keys, values = self._parameters, *arguments[:2]
        q = q.view(len(q), -1, 1, p.head_dim)[:, : p.heads]
        if p.paged:
            pages = arguments[2 if p.page_table else 3].view(len(q), -1)
            keys, values = (cache[pages].flatten(1, 2).transpose(1, 2) for cache in (keys, values))
        return F.scaled_dot_product_attention(q, keys, values, scale=arguments[-1], enable_gqa=True)
