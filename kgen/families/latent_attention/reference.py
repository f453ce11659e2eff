"""Latent attention in torch."""

from typing import Any

import torch
import torch.nn.functional as F

from kgen.families.latent_attention.parameters import LatentParameters
from kgen.kit.tensors import widen


class Reference:
    """The definition. It rounds the new entry, and the operands of each product."""

    def __init__(self, parameters: LatentParameters, grid: float = 1.0) -> None:
        self._parameters, self._grid = parameters, grid

    def rounded_otherwise(self) -> list["Reference"]:
        """Weights are rounded relative to the largest so far, and mixtures split by split."""
        return [Reference(self._parameters, grid) for grid in (0.61, 0.73, 0.87)]

    def run(self, *arguments: Any) -> torch.Tensor:
        p = self._parameters
        given = dict(zip(p.signature.arguments, arguments, strict=True))
        dtype, caches = given["q"].dtype, (given["latent_cache"], given["rope_cache"])

        def rounded(value: torch.Tensor, grid: float = 1.0) -> torch.Tensor:
            return widen((value * grid).to(dtype)) / grid

        q = widen(given["q"]).unflatten(1, (-1, p.nope_dim + p.rope_dim))
        up = widen(given["kv_up"])
        if p.lora_rank:
            up = up + rounded(rounded(given["B"]) @ rounded(given["A"]) * given["lora_scale"])
        up = up.unflatten(0, (q.shape[1], -1))
        absorbed = torch.einsum("bhd,hdr->bhr", q[..., : p.nope_dim], up[:, : p.nope_dim])
        queries = rounded(torch.cat([absorbed, self._turned(q[..., p.nope_dim :], given)], -1))
        latent, key = widen(given["kv"]).split([p.kv_rank, p.rope_dim], 1)
        latent = latent * (latent.square().mean(1, keepdim=True) + p.eps).rsqrt()
        new = (latent * given["norm_weight"], self._turned(key[:, None], given)[:, 0])
        mixtures = torch.zeros_like(absorbed)
        for row in range(len(q)):
            (outer, slots), has_last = self._tokens(given, row)
            for cache, entries in zip(caches, new, strict=True) if has_last else ():
                cache[outer[-1], slots[-1]] = entries[row]
            keys = widen(torch.cat([cache[outer, slots] for cache in caches], 1))
            logits = queries[row] @ keys.T * given["sm_scale"]
            if p.query_scales:
                logits = logits * given["query_scales"][given["positions"][row]]
            weights = (logits - F.pad(logits, (0, 1), value=-3e38).amax(1, keepdim=True)).exp()
            total = weights.sum(1, keepdim=True)
            mixed = rounded(weights, self._grid) @ keys[:, : p.kv_rank]
            mixtures[row] = rounded(mixed / total.where(total != 0, 1.0), self._grid)
        return torch.einsum("bhr,hvr->bhv", mixtures, up[:, p.nope_dim :]).flatten(1).to(dtype)

    def _turned(self, x: torch.Tensor, given: dict[str, Any]) -> torch.Tensor:
        cos, sin = (given[name][given["positions"], None] for name in ("cos", "sin"))
        a, b = (x[..., ::2], x[..., 1::2]) if self._parameters.rope == "pairs" else x.chunk(2, -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

    def _tokens(self, given: dict[str, Any], row: int) -> tuple[Any, bool]:
        """An index of a cache that gives a row's tokens, and whether the last one exists."""
        size, cache, end = self._parameters.page_size, given["latent_cache"], given["lengths"][row]
        if not size:
            end = min(max(int(end), 0), cache.shape[1])
            slots = torch.arange(end, device=cache.device)[max(int(given["starts"][row]), 0) :]
            return (torch.full_like(slots, row), slots), len(slots) > 0
        table = given["page_table"][row]
        tokens = torch.arange(min(max(int(end), 0), len(table) * size), device=cache.device)
        exists = ((table >= 0) & (table < len(cache)))[tokens // size]
        return (table[tokens // size][exists], tokens[exists] % size), bool(exists[-1:].any())


class Builtin:
    """torch's products on full rows, as if they had no pages. It does only the attention itself."""

    def __init__(self, parameters: LatentParameters) -> None:
        self._parameters = parameters

    def run(self, q: torch.Tensor, _: Any, *others: Any) -> torch.Tensor:
        latents, keys = (cache.view(len(q), -1, cache.shape[-1]) for cache in others[:2])
        queries = [q.new_ones(len(q), self._parameters.heads, c.shape[-1]) for c in others[:2]]
        logits = torch.baddbmm(queries[1] @ keys.mT, queries[0], latents.mT)
        return torch.bmm(logits.softmax(-1), latents)
