"""Reads a plain prompt straight into a session's caches. A short one is replayed as a graph."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from ..anatomy import Parts
from ..kernels import Launch
from .caches import Pair
from .decoder import Attention, Decoder, Inspected
from .graphs import Graph, Pool

_ROUND_TOKENS = 64
_MOST_CAPTURED = 1024  # tokens in all rows


def can_read(decoder: Decoder, seen: Inspected, tokens: int) -> bool:
    """Whether its attention is causal and nothing more."""
    is_plain = all(not a.soft_cap and (a.window or tokens) >= tokens for a in seen.attentions)
    return is_plain and decoder.is_text_only and not decoder.architecture.query_scales


def padded_length(batch: int, tokens: int) -> int | None:
    """Of the graph that serves this prompt, if one does."""
    padded = -(-tokens // _ROUND_TOKENS) * _ROUND_TOKENS
    return padded if batch * padded <= _MOST_CAPTURED else None


class Reader:
    """For prompts of up to one length. Only with a pool may they be shorter."""

    def __init__(
        self, decoder: Decoder, seen: Inspected, shape: tuple[int, int], pool: Pool | None
    ) -> None:
        like = seen.norm_weight
        self._decoder, self.graph = decoder, Graph(decoder.kernels, like, pool)
        self._ids = like.new_zeros(shape, dtype=torch.int64)
        self._last = like.new_zeros(1, dtype=torch.int64)
        tail = torch.arange(shape[1], device=like.device)[-_ROUND_TOKENS:]  # where padding can lie
        self._tail = None if pool is None else tail
        table = (2, *shape, decoder.sizes.rotary_dim // 2)
        kinds = {each.rope for each in seen.attentions if each.rope is not None}
        self._angles = {kind: like.new_zeros(table, dtype=torch.float32) for kind in kinds}

    def read(
        self,
        seen: Inspected,
        rings: Sequence[Pair],
        input_ids: torch.Tensor,
        position_ids: torch.Tensor,
        calls: Counter[str],
    ) -> torch.Tensor:
        """The logits after each row."""
        tokens = input_ids.shape[1]
        self._ids.zero_()[:, :tokens] = input_ids
        self._last.fill_(tokens - 1)
        for kind, tables in self._angles.items():
            for table, values in zip(tables.zero_(), seen.angles(kind, position_ids), strict=True):
                table[:, :tokens] = values
        return self.graph.run(partial(self._run, seen, rings), calls)

    def _run(self, seen: Inspected, rings: Sequence[Pair], launch: Launch) -> torch.Tensor:
        angles = {kind: tables.unbind() for kind, tables in self._angles.items()}
        is_padding = None if self._tail is None else (self._tail > self._last)[:, None, None]

        def attend(index: int, parts: Parts, attention: Attention, qkv: torch.Tensor) -> Any:
            sizes, (heads, kv_heads) = self._decoder.sizes, self._decoder.sizes.local_heads
            qkv = qkv.view(*self._ids.shape, -1, sizes.head_dim)
            if is_padding is not None:  # attention gives it a weight of 0, but 0 * inf is NaN
                qkv[:, -_ROUND_TOKENS:].masked_fill_(is_padding, 0)
            q, k, v = qkv.split_with_sizes((heads, kv_heads, kv_heads), 2)
            if attention.rope is not None:
                q, k = launch("rope", q, k, *angles[attention.rope], *parts.head_norms)
            q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
            for ring, new in zip(rings[index], (k, v), strict=True):
                count = min(ring.shape[2], new.shape[2])
                ring.narrow(2, 0, count).copy_(new.narrow(2, 0, count))
            scale = parts.layer.self_attn.scaling
            mixed = F.scaled_dot_product_attention(
                q, k, v, is_causal=True, scale=scale, enable_gqa=True
            )
            return mixed.transpose(1, 2).reshape(self._ids.numel(), -1)

        x = self._decoder.hidden_states(launch, seen, self._ids.flatten(), attend)
        last = x.view(*self._ids.shape, -1).index_select(1, self._last)
        return self._decoder.logits(launch, seen, last.flatten(1))
