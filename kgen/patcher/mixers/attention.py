"""Causal attention with grouped queries and RoPE, over a KV cache."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F

from .. import rope
from ..batch import Batch
from ..errors import UnsupportedError
from ..kernels import Launch
from ..linear import sharded
from ..linear.projection import Projection
from ..norm import RMSNorm
from ..parts import Binder, tensor
from ..state.kv_cache import KVCache
from . import Mixer, Settings

_SETTINGS = ("head_dim", "scaling", "layer_idx", "use_rope", "use_qk_norm")


class Rope(NamedTuple):
    layer_type: str | None  # empty if all layers take the same, and None for no rotation
    dim: int
    scales_queries: bool


@dataclass
class Attention(Mixer):
    """The defaults describe Llama."""

    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")  # or one that has them all
    qk_norm: Literal["head", "all"] | None = None  # over each head, or over all heads at once
    rope: Literal["halves", "pairs"] = "halves"
    rope_by_layer_type: bool = False
    partial_rope: str | None = None  # the rotary embedding's class, if it may turn part of a head
    # Which layers have config.sliding_window: all, or those that its layer_types name.
    windows: Literal["all", "layer_types"] | None = None
    names_window: bool = True  # to the attention function, and not only through the mask
    soft_cap: str | None = None  # the attribute that caps the scores
    # From the module and position ids to a factor for each query, as `[batch, 1, tokens, 1]`.
    query_scales: Callable[[Any, torch.Tensor], torch.Tensor] | None = None
    output_gate: bool = False  # each head's query is followed by a gate, whose sigmoid scales it
    dropouts: Sequence[str] = ()
    out: str = "o_proj"
    qk_norms: tuple[str, ...] = ("q_norm", "k_norm")
    is_positioned: Callable[[Any], bool] = lambda module: True  # its layer is given cos and sin
    angle_copies: int = 2  # of each value in those

    kind = "attention"

    def bind(self, binder: Binder, norm: RMSNorm | None, alpha: float | None) -> None:
        config, head_dim = binder.module.config, binder.module.head_dim
        heads, kv_heads, n = config.num_attention_heads, config.num_key_value_heads, None
        # Each GPU then has every head, since a shard cuts across them or a norm spans them.
        gathers = len(self.qkv) == 1 or self.qk_norm == "all"
        if (ranks := sharded.ranks(binder)) > 1 and not gathers:
            heads, kv_heads = sharded.part_in(binder).heads(heads, kv_heads, ranks)
            n = (heads * (1 + self.output_gate) + 2 * kv_heads) * head_dim
        self._qkv = Projection(binder, *self.qkv, norm=norm, split=sharded.Columns(gathers, n))
        self._o = Projection(binder, self.out, alpha=alpha, split=sharded.Rows(gathers))
        queries = self._o.k * (1 + self.output_gate)
        keys = (self._qkv.n - queries) // 2
        if self._qkv.widths not in ([queries, keys, keys], [queries + 2 * keys]):
            raise UnsupportedError("its projections do not fit together in size")
        if n is None:  # by its weights, which may have been pruned
            heads, kv_heads = self._o.k // head_dim, keys // head_dim
        entry = self.bind_rope(binder, self._qkv.k, heads, kv_heads)
        entry |= {"append": True, "early_loads": True}
        entry |= {"query_scales": True} if self.query_scales else {}
        entry |= {"output_gate": True} if self.output_gate else {}
        self.step = binder.kernel("decode_attention", "a decode step", True, **entry)

    def bind_rope(self, binder: Binder, hidden: int, heads: int, kv_heads: int) -> dict[str, Any]:
        """All but the projections, which may then be any modules. Returns RoPE's parameters."""
        entry = self.describe(binder, hidden, heads, kv_heads)
        self.norms = self.qk_norms if self.qk_norm else ()
        if self.norms:
            first, second = (binder[name].bind(RMSNorm).parameters for name in self.norms)
            if first != second:
                raise UnsupportedError("the norms of its queries and its keys differ in eps")
            entry |= {"qk_norm": self.qk_norm, **first}
        self._rope = binder.kernel("rope", "RoPE on many tokens", **entry)
        return entry

    def describe(self, binder: Binder, hidden: int, heads: int, kv_heads: int) -> dict[str, Any]:
        module, self.hidden = binder.module, hidden
        binder.claim(*_SETTINGS, *filter(None, [self.soft_cap]))
        self.modeling, self.counts = sys.modules[type(module).__module__], (heads, *[kv_heads] * 2)
        self.head_dim = self.rotary_dim = module.head_dim
        queries = heads * (1 + self.output_gate)
        self.widths = [n * self.head_dim for n in (queries, kv_heads, kv_heads)]
        self.cached_per_token, self.cache_widths = 2 * kv_heads * self.head_dim, [self.head_dim] * 2
        entry = {"heads": heads, "kv_heads": kv_heads, "head_dim": self.head_dim, "rope": self.rope}
        if self.partial_rope:  # each rope_type makes its own use of partial_rotary_factor
            with torch.device("cpu"):
                rotary = getattr(self.modeling, self.partial_rope)(module.config)
            self.rotary_dim = 2 * len(rotary.inv_freq)
        return entry | ({} if self.rotary_dim == self.head_dim else {"rotary_dim": self.rotary_dim})

    def settings(self, module: Any) -> Settings:
        config = module.config
        has_types = self.windows == "layer_types" or self.rope_by_layer_type
        layer_type = config.layer_types[module.layer_idx] if has_types else ""
        has_window = self.windows == "all" or (self.windows and layer_type == "sliding_attention")
        # Where transformers lets SDPA run such a model at all, it leaves the cap out.
        cap = self.soft_cap and config._attn_implementation != "sdpa" and self.soft_cap
        table = layer_type if self.rope_by_layer_type else ""
        turned = table if self.rotates(module) else None
        kind = Rope(turned, self.rotary_dim, bool(self.query_scales))
        window = (has_window and config.sliding_window) or 0
        return Settings(window, kind, (cap and getattr(module, cap)) or 0.0)

    def tables(self, module: Any, settings: Any, rotary: Any, like: Any, positions: Any) -> Any:
        if settings.positions.layer_type is None:  # the step then turns by no angle
            ones = like.new_ones(*positions.shape[-2:], self.rotary_dim // 2)
            found = [ones, ones * 0]
        else:
            layer_type, dim, _ = settings.positions
            found = rope.cos_sin(rotary, like, layer_type, positions, dim)
        if self.query_scales:  # rounded as the module does
            found.append(self.query_scales(module, positions)[:, 0, :, 0].to(like.dtype))
        return found

    def new_state(self, sequences: int, slots: int, like: torch.Tensor) -> KVCache:
        return KVCache(like, (sequences, self.counts[1], slots), self.cache_widths)

    def can_prefill(self, settings: Settings, tokens: int) -> bool:
        """Only if it is causal and nothing more, since that attention is torch's."""
        return not (settings.soft_cap or self.query_scales or 0 < settings.window < tokens)

    suits_torch = can_prefill

    def project(self, launch: Launch, module: Any, x: torch.Tensor, norm: Any) -> Any:
        return self._qkv(launch, module, x, norm)

    def mix(self, launch: Launch, module: Any, qkv: Any, cache: KVCache, batch: Batch) -> Any:
        settings, past = self.settings(module), batch.past
        tables = batch.tables[settings.positions]
        if past is None:
            return self._prefill(launch, module, qkv, cache, batch, tables)
        held = (*cache.tensors, past.starts[settings.window], past.lengths)
        turn = (past.entries, *[table.flatten(0, 1) for table in tables], *self.weights(module))
        options = {"window": settings.window, "soft_cap": settings.soft_cap}
        return launch(self.step, qkv, *held, *turn, *self.scoring(module), **options)[0].flatten(1)

    def output(self, launch: Launch, module: Any, mixed: torch.Tensor, residual: Any) -> Any:
        return self._o(launch, module, mixed, residual)

    def heads(self, qkv: torch.Tensor) -> Sequence[torch.Tensor]:
        """From `[batch, tokens, all]` to q, k and v as `[batch, tokens, heads, head_dim]`."""
        parts = zip(qkv.split_with_sizes(self.widths, 2), self.counts, strict=True)
        q, k, v = (part.unflatten(2, (count, -1)) for part, count in parts)
        return q[..., : self.head_dim] if self.output_gate else q, k, v

    def gated(self, y: torch.Tensor, qkv: Any) -> torch.Tensor:
        """`y` has the heads' outputs, in the shape of q."""
        if not self.output_gate:
            return y
        gates = qkv[..., : self.widths[0]].unflatten(2, (-1, 2, self.head_dim))[:, :, :, 1]
        return y * torch.sigmoid(gates)

    def prepared(self, launch: Launch, module: Any, heads: Any, *cos_sin: Any) -> Any:
        """q, k and v after their norms and RoPE."""
        if not self.rotates(module):
            return heads
        weights = [weight.to(heads[0].dtype) for weight in self.weights(module)]
        return *launch(self._rope, *heads[:2], *cos_sin, *weights), heads[2]

    def cached(self, module: Any, heads: Any, cache: Any, keywords: dict[str, Any]) -> Any:
        """What transformers' attention function takes. It may change that one's `keywords`."""
        return heads if cache is None else (heads[0], *cache.update(*heads[1:], module.layer_idx))

    def attend(self, launch: Launch, module: Any, heads: Any, cache: KVCache, batch: Batch) -> Any:
        """Of whole prompts, which it also puts into the cache."""
        q, k, v = (each.transpose(1, 2) for each in heads)
        cache.begin(k, v)
        options = {"is_causal": True, "scale": self.scoring(module)[-1], "enable_gqa": True}
        return F.scaled_dot_product_attention(q, k, v, **options).transpose(1, 2)

    def _prefill(
        self, launch: Launch, module: Any, qkv: Any, cache: KVCache, batch: Batch, tables: Any
    ) -> torch.Tensor:
        qkv = qkv.view(batch.sequences, batch.tokens, -1)
        batch.clear_padding(qkv)
        heads = self.prepared(launch, module, self.heads(qkv), *tables)
        y = self.gated(self.attend(launch, module, heads, cache, batch), qkv)
        return y.reshape(batch.sequences * batch.tokens, -1)

    def weights(self, module: Any) -> list[torch.Tensor]:
        return [tensor(module._modules[name], "weight") for name in self.norms]

    def scoring(self, module: Any) -> list[Any]:
        """The last arguments of its kernels: any sinks, and the scale of its logits."""
        return [module.scaling]

    def rotates(self, module: Any) -> bool:
        return bool(module.__dict__.get("use_rope", True) and self.is_positioned(module))

    def probe_arguments(self, module: Any) -> dict[str, Any]:
        """Any further ones that the module's forward needs."""
        return {}
