"""A decoder layer's forward, for a prompt: kernels around transformers' cache and attention."""

import contextlib
from typing import Any

import torch

from . import attending, guard, unfused
from .anatomy import Parts
from .architectures import Architecture
from .block import Block
from .kernels import Kernels, Launch
from .report import Patch
from .residual import FusedResidual, LayerArguments, checkpoints_itself
from .swap import Declined, Swap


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

    def objection(self, layer: Any) -> str | None:
        return super().objection(layer) or checkpoints_itself(layer)

    def fall_back(self, patch: Patch, layer: Any, /, *arguments: Any, **keywords: Any) -> Any:
        serve = super().fall_back if self._residual is None else self._residual.serve
        return serve(patch, layer, *arguments, **keywords)

    def attempt(self, patch: Patch, layer: Any, /, *arguments: Any, **keywords: Any) -> Any:
        given, sizes = self._arguments.by_name(arguments, keywords), self._block.sizes
        if given is None or not isinstance(given["position_embeddings"], tuple):
            return Declined("it was called with unusual arguments")
        x, angles = given.pop("hidden_states"), given.pop("position_embeddings")
        cache = next(given.pop(name) for name in attending.CACHE_NAMES if name in given)
        parts = guard.tensors(x, *angles) or self._block.parts_of(layer, x)
        if isinstance(parts, str):
            return Declined(parts)
        if reason := attending.objection(sizes, x, angles, cache, layer.self_attn.layer_idx):
            return Declined(reason)
        launch = self._kernels.launcher(x.dtype, patch.count_call)
        if isinstance(launch, str):
            return Declined(launch)
        qkv = self._block.qkv(launch, parts, x)
        attended = self._attend(launch, parts, angles, cache, given, qkv)
        # Gradients may come in through the cache, as in prefix tuning, or the mask or the function.
        # The cache has its new keys by now, so the layer cannot start again.
        if reason := guard.tensors(x, attended) or _other_dtype(x, attended):
            patch.count_fallback(layer, reason)
            branch = layer.self_attn.o_proj(attended)
            return unfused.after_attention(layer, sizes.architecture, x, branch)
        return self._block.after_attention(launch, parts, x, attended)

    def _attend(
        self, launch: Launch, parts: Parts, angles: Any, cache: Any, others: Any, qkv: torch.Tensor
    ) -> torch.Tensor:
        def rope(*arguments: torch.Tensor) -> Any:
            return launch("rope", *arguments, *parts.head_norms)

        sizes, modeling, attention = self._block.sizes, self._block.modeling, parts.layer.self_attn
        counts = (sizes.heads, sizes.kv_heads, sizes.kv_heads)
        heads = qkv.unflatten(2, (-1, sizes.head_dim)).split_with_sizes(counts, 2)
        return attending.attend(sizes, modeling, attention, heads, rope, angles, cache, others)[0]


def _other_dtype(x: torch.Tensor, attended: torch.Tensor) -> str | None:
    return None if attended.dtype == x.dtype else f"its attention gives {attended.dtype}"
