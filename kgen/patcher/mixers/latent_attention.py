"""Multi-head latent attention, which caches one latent and one turned key for each token.

A step attends to the latents themselves. A prefill expands them to each head's keys and values.
"""

import sys
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from ..batch import Batch
from ..errors import UnsupportedError
from ..kernels import Launch
from ..linear import Linear
from ..linear.projection import Projection
from ..norm import RMSNorm
from ..parts import Binder, tensor
from ..state.kv_cache import KVCache
from . import Settings
from .attention import Attention

_SIZES = ("num_heads", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")


@dataclass
class LatentAttention(Attention):
    qkv: tuple[str, ...] = ()  # no two of its projections are swapped on their own

    kind = "latent_attention"

    def bind(self, binder: Binder, norm: RMSNorm | None, alpha: float | None) -> None:
        module = binder.module
        binder.claim(*_SIZES, "q_lora_rank", "scaling", "layer_idx")
        heads, self.rank, self.nope_dim, self.rotary_dim, self.value_dim = (
            getattr(module, name) for name in _SIZES
        )
        self.modeling, self.counts = sys.modules[type(module).__module__], (heads, 1, heads)
        self.head_dim, self.norms = self.nope_dim + self.rotary_dim, ()
        self.cache_widths = [self.rank, self.rotary_dim]
        self.cached_per_token = sum(self.cache_widths)
        self.interleaves = module.config.rope_interleave
        self._bind_projections(binder, norm, alpha)

        latent_norm = binder["kv_a_layernorm"].bind(RMSNorm)
        self.latent_norm = binder.kernel(use="the latents' norm", **latent_norm.entry)
        sizes = {"heads": heads, "kv_heads": 1, "head_dim": self.rotary_dim}
        self._rope = binder.kernel("rope", "RoPE on many tokens", **sizes)
        entry = {"heads": heads, "kv_rank": self.rank, "nope_dim": self.nope_dim}
        entry |= {"rope_dim": self.rotary_dim, "value_dim": self.value_dim, "eps": latent_norm.eps}
        entry |= {"rope": "pairs" if self.interleaves else "halves", "early_loads": True}
        entry |= {"query_scales": True} if self.query_scales else {}
        if adapter := module.kv_b_proj._modules.get("lora"):
            dtype = str(adapter.dtype).removeprefix("torch.")
            entry |= {"lora_rank": len(adapter.A), "lora_dtype": dtype}
        self.step = binder.kernel("latent_attention", "a decode step", True, **entry)

    def bind_rope(self, binder: Binder, hidden: int, heads: int, kv_heads: int) -> dict[str, Any]:
        raise UnsupportedError("its keys come from latents, so its norms take kernels of their own")

    def _bind_projections(self, binder: Binder, norm: RMSNorm | None, alpha: float | None) -> None:
        heads, is_direct = self.counts[0], binder.module.q_lora_rank is None
        self.inputs = ("q_proj" if is_direct else "q_a_proj", "kv_a_proj_with_mqa")
        self._down, self._q_up = Projection(binder, *self.inputs, norm=norm), None
        if not is_direct:
            self._q_up = Projection(binder, "q_b_proj", norm=binder["q_a_layernorm"].bind(RMSNorm))
        self._kv_up = Projection(binder, "kv_b_proj", early_loads=False)
        self._o, self.hidden = Projection(binder, self.out, alpha=alpha), self._down.k
        if type(up := self._kv_up.linear) is not Linear or up.has_bias:
            raise UnsupportedError("a step needs its kv_b_proj as one plain weight")
        queries = self._q_up.n if self._q_up else self._down.widths[0]
        per_head = (self.head_dim, self.nope_dim + self.value_dim, self.value_dim)
        found = (queries, up.n, self._o.k, self._down.widths[1])
        if found != (*(heads * each for each in per_head), self.cached_per_token):
            raise UnsupportedError("its projections do not fit together in size")

    def fallback_reason(self, module: Any) -> str | None:
        is_same = module.config.rope_interleave == self.interleaves
        return None if is_same else "rope_interleave was changed"

    def can_prefill(self, settings: Settings, tokens: int) -> bool:
        return True

    def project(self, launch: Launch, module: Any, x: torch.Tensor, norm: Any) -> Any:
        """The queries, and each token's latent beside its key."""
        q, kv = self._down(launch, module, x, norm).split(self._down.widths, -1)
        if self._q_up:
            q = self._q_up(launch, module, q, tensor(module._modules["q_a_layernorm"], "weight"))
        return q, kv

    def mix(self, launch: Launch, module: Any, qkv: Any, cache: KVCache, batch: Batch) -> Any:
        tables, past = batch.tables[self.settings(module).positions], batch.past
        if past is not None:
            held = (*(each[:, 0] for each in cache.tensors), past.starts[0], past.lengths)
            turn = (past.entries, *[table.flatten(0, 1) for table in tables])
            return launch(self.step, *qkv, *held, *turn, *self.step_operands(module))
        q, kv = (each.unflatten(0, (batch.sequences, -1)) for each in qkv)
        batch.clear_padding(kv)
        q, *entries = self.prepared(launch, module, (q, kv), *tables)
        cache.begin(*(each.transpose(1, 2) for each in entries))
        return self.attend_in_torch(module, q, *self.expanded(launch, module, *entries))

    def prepared(self, launch: Launch, module: Any, heads: Any, *tables: Any) -> Any:
        """Each head's query, and what the cache holds as one head's keys and values."""
        q, (latents, keys) = heads[0], heads[1].split(self.cache_widths, -1)
        q, q_rope = q.unflatten(-1, (-1, self.head_dim)).split([self.nope_dim, self.rotary_dim], -1)
        turning = (q_rope, keys[..., None, :])
        if self.interleaves:  # the results are in halves
            turning = tuple(each.unflatten(-1, (-1, 2)).mT.flatten(-2) for each in turning)
        q_rope, keys = launch(self._rope, *turning, *tables[:2])
        q = _joined(q, q_rope)
        q = q * tables[2][..., None, None].to(q.dtype) if tables[2:] else q
        return q, launch(self.latent_norm, latents, self.weights(module)[0])[..., None, :], keys

    def expanded(self, launch: Launch, module: Any, latents: Any, keys: Any) -> Any:
        """From one head of each to all heads' keys and values."""
        both = self.up(launch, module, latents[..., 0, :]).unflatten(-1, (self.counts[0], -1))
        k, v = both.split([self.nope_dim, self.value_dim], -1)
        return _joined(k, keys.expand(*k.shape[:-1], -1)), v

    def up(self, launch: Launch, module: Any, latents: torch.Tensor) -> Any:
        return self._kv_up(launch, module, latents.flatten(0, -2)).unflatten(0, latents.shape[:-1])

    def attend_in_torch(self, module: Any, *heads: torch.Tensor) -> torch.Tensor:
        """From `[sequences, tokens, heads, ...]` to a row for each token."""
        q, k, v = (each.transpose(1, 2) for each in heads)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=module.scaling)
        return y.transpose(1, 2).flatten(2).flatten(0, 1)

    def weights(self, module: Any) -> list[torch.Tensor]:
        return [tensor(module._modules[name], "weight") for name in ("kv_a_layernorm", "kv_b_proj")]

    def step_operands(self, module: Any) -> list[Any]:
        """The last arguments of a step's kernel."""
        adapter = module._modules["kv_b_proj"]._modules.get("lora")
        lora = () if adapter is None else adapter.operands()
        return [*self.weights(module), module.scaling, *lora]


def _joined(*parts: torch.Tensor) -> torch.Tensor:
    """Along the last axis. torch moves one element for each thread, so those are made wider."""
    sizes = (
        n for each in parts for n in (each.shape[-1], each.storage_offset(), *each.stride()[:-1])
    )
    if torch.compiler.is_compiling() or torch.is_grad_enabled() or any(n % 8 for n in sizes):
        return torch.cat(parts, -1)
    return torch.cat([each.view(torch.complex128) for each in parts], -1).view(parts[0].dtype)
