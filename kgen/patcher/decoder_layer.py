"""A decoder layer's forward, for a prompt: kernels around transformers' cache and attention."""

import contextlib
from functools import partial
from typing import Any

import torch

from . import guard
from .anatomy import Parts
from .architectures import Architecture
from .block import Block
from .kernels import Kernels, Launch
from .report import Patch
from .residual import FusedResidual, LayerArguments
from .swap import Declined, Swap

CACHE_NAMES = ("cache", "past_key_values")  # the second is the older one
# They need nothing but the new keys and values.
_PLAIN_CACHES = ("DynamicCache", "StaticCache", "NoneType")


def swap_for(layer: Any, kernels: Kernels, architecture: Architecture) -> Swap:
    """The whole layer if there are kernels for it, or else only its first add and norm."""
    try:
        return DecoderLayer(layer, kernels, architecture)
    except guard.UnsupportedError:
        if not architecture.adds_then_normalizes:
            raise
    return FusedResidual(layer, kernels, architecture)


class DecoderLayer(Swap):
    """Its modules keep kernels of their own, for the calls that this declines."""

    def __init__(self, layer: Any, kernels: Kernels, architecture: Architecture) -> None:
        self._block, self._arguments = Block(layer, architecture, kernels), LayerArguments(layer)
        if self._block.sizes.ranks > 1:
            raise guard.UnsupportedError("its weights are sharded")
        self._kernels = self._block.kernels.joined({"rope": self._block.sizes.rope_kernel()})
        self.kernel_name, self.watch = self._kernels.names, guard.Watch(layer, {"": ()})
        self._residual = None
        if architecture.adds_then_normalizes:
            with contextlib.suppress(guard.UnsupportedError):
                self._residual = FusedResidual(layer, kernels, architecture)

    def fall_back(self, patch: Patch, layer: Any, /, *arguments: Any, **keywords: Any) -> Any:
        serve = super().fall_back if self._residual is None else self._residual.serve
        return serve(patch, layer, *arguments, **keywords)

    def attempt(self, patch: Patch, layer: Any, /, *arguments: Any, **keywords: Any) -> Any:
        given, sizes = self._arguments.by_name(arguments, keywords), self._block.sizes
        if given is None or not isinstance(given["position_embeddings"], tuple):
            return Declined("it was called with unusual arguments")
        x, angles = given.pop("hidden_states"), given.pop("position_embeddings")
        cache = next(given.pop(name) for name in CACHE_NAMES if name in given)
        parts = guard.tensors(x, *angles) or self._block.inspect(layer, x)
        if isinstance(parts, str):
            return Declined(parts)
        if type(cache).__name__ not in _PLAIN_CACHES:
            return Declined(f"its cache is a {type(cache).__name__}")
        if x.ndim != 3 or x.shape[2] != sizes.hidden or not all(self._fits(a, x) for a in angles):
            return Declined("its input has the wrong shape")
        launch = self._kernels.launcher(x.dtype, patch.count_call)
        if isinstance(launch, str):
            return Declined(launch)
        return self._block.run(
            launch, parts, x, partial(self._attend, launch, parts, angles, cache, given)
        )

    def _fits(self, angles: torch.Tensor, x: torch.Tensor) -> bool:
        shape = (x.shape[1], self._block.sizes.rotary_dim)
        return angles.shape[1:] == shape and angles.dtype in (x.dtype, torch.float32)

    def _attend(
        self, launch: Launch, parts: Parts, angles: Any, cache: Any, others: Any, qkv: torch.Tensor
    ) -> torch.Tensor:
        block, sizes, attention = self._block, self._block.sizes, parts.layer.self_attn
        heads = qkv.unflatten(2, (-1, sizes.head_dim))
        q, k, v = heads.split_with_sizes((sizes.heads, sizes.kv_heads, sizes.kv_heads), 2)
        if getattr(attention, "use_rope", True):
            cos, sin = (
                a.narrow(2, 0, sizes.rotary_dim // 2) for a in angles
            )  # each is there twice
            if cos.shape[0] != qkv.shape[0]:
                cos, sin = (a.expand(qkv.shape[0], -1, -1) for a in (cos, sin))
            q, k = launch("rope", q, k, cos, sin, *parts.head_norms)
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        if block.architecture.query_scales:
            q = q * block.query_scales(parts.layer, others["position_ids"]).to(q.dtype)
        if cache is not None:
            k, v = cache.update(k, v, attention.layer_idx)

        mask, config = others.pop("attention_mask"), attention.config
        if block.architecture.windows and block.architecture.names_window:
            owner = config if block.architecture.windows == "all" else attention
            others["sliding_window"] = owner.sliding_window
        if block.architecture.caps_attention:
            others["softcap"] = attention.attn_logit_softcapping
        function = block.modeling.ALL_ATTENTION_FUNCTIONS.get_interface(
            config._attn_implementation, block.modeling.eager_attention_forward
        )
        mixed, _ = function(
            attention, q, k, v, mask, dropout=0.0, scaling=attention.scaling, **others
        )
        return torch.flatten(mixed, 2)
