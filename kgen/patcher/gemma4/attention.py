"""Attention with a norm on its values, which may be its keys, or with another layer's cache."""

from dataclasses import dataclass
from typing import Any, Literal

import torch

from .. import probes
from ..errors import UnsupportedError
from ..kernels import Entry, Launch
from ..linear.projection import Projection
from ..mixers.windowed_attention import WindowedAttention
from ..norm import RMSNorm
from ..parts import Binder

_SETTINGS = ("is_kv_shared_layer", "store_full_length_kv", "layer_type")


@dataclass
class GemmaAttention(WindowedAttention):
    qk_norm: Literal["head", "all"] | None = "head"
    rope_by_layer_type: bool = True
    windows: Literal["all", "layer_types"] | None = "layer_types"

    def bind_step(self, binder: Binder, norm: RMSNorm | None, alpha: float | None) -> None:
        module, self.has_state = binder.module, not binder.module.is_kv_shared_layer
        self.qkv = tuple(name for name in self.qkv if module._modules.get(name) is not None)
        self._qkv = Projection(binder, *self.qkv, norm=norm)
        self._o = Projection(binder, self.out, alpha=alpha)
        heads = self._o.k // module.head_dim
        self.qk_norms = self.qk_norms if self.has_state else ("q_norm", "q_norm")
        entry = super().bind_rope(binder, self._qkv.k, heads, heads // module.num_key_value_groups)
        self.widths = self.widths[: len(self.qkv)]
        if self._qkv.widths != self.widths:
            raise UnsupportedError("its projections do not fit together in size")
        if self.has_state:
            if binder["v_norm"].bind(RMSNorm, False).eps != entry["eps"]:
                raise UnsupportedError("the norms of its keys and its values differ in eps")
            self._v_norm = binder.kernel(
                "rmsnorm", "its values' norm", hidden_size=self.head_dim, eps=entry["eps"]
            )
            entry |= {"append": True, "v_norm": True, "early_loads": True}
            entry |= {"k_eq_v": True} if len(self.qkv) == 2 else {}
        self.step = binder.kernel("decode_attention", "a decode step", True, **entry)
        binder.claim("head_dim", "scaling", "layer_idx", *_SETTINGS)

    def bind_rope(self, binder: Binder, hidden: int, heads: int, kv_heads: int) -> Entry:
        raise UnsupportedError("its values have a norm, so its norms take kernels of their own")

    def project(self, launch: Launch, module: Any, x: torch.Tensor, norm: Any) -> Any:
        """A step that adds nothing to the cache takes its queries as heads."""
        y = super().project(launch, module, x, norm)
        return y if self.has_state else y.unflatten(-1, (-1, self.head_dim))

    def heads(self, qkv: torch.Tensor) -> Any:
        """Where there are no keys, some queries go through the kernel in their place."""
        parts = qkv.flatten(2).split(self.widths, 2)
        q, *others = (each.unflatten(2, (-1, self.head_dim)) for each in parts)
        others = others or [q[:, :, : self.counts[1]]]
        return q, others[0], others[-1]

    def prepared(self, launch: Launch, module: Any, heads: Any, *cos_sin: Any) -> Any:
        weights = [self.weights(module)[index].to(heads[0].dtype) for index in (0, -1)]
        (q, k), v = launch(self._rope, *heads[:2], *cos_sin, *weights), heads[2]
        return q, k, launch(self._v_norm, v, v.new_ones(self.head_dim)) if self.has_state else v

    def cached(self, module: Any, heads: Any, cache: Any, keywords: dict[str, Any]) -> Any:
        shared = keywords.pop("shared_kv_states")
        if not self.has_state:
            return heads[0], *(each.to(heads[0].device) for each in shared[module.layer_type])
        heads = super().cached(module, heads, cache, keywords)
        if module.store_full_length_kv:
            shared[module.layer_type] = tuple(heads[1:])
        return heads

    def weights(self, module: Any) -> list[torch.Tensor]:
        return super().weights(module)[: 1 + self.has_state]

    def probe_arguments(self, module: Any) -> dict[str, Any]:
        return {"shared_kv_states": {module.layer_type: tuple(probes.random(2, 1, 1, 1, 4))}}
