"""Fuses a decoder layer's residual add after attention with the norm that follows it."""

import inspect
from typing import Any

import torch

from . import guard, probes
from .architectures import Architecture, identify
from .kernels import Kernels
from .layers import Norm
from .report import Patch
from .swap import Declined, Swap


class LayerArguments:
    """They change between releases of transformers, so a layer passes on any."""

    def __init__(self, layer: Any) -> None:
        parameters = inspect.signature(type(layer).forward).parameters.values()
        named = [p for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD][1:]
        self._names = tuple(p.name for p in named)
        self._defaults = {p.name: p.default for p in named[1:]}

    def by_name(self, arguments: Any, keywords: dict[str, Any]) -> dict[str, Any] | None:
        """With the defaults filled in. None for a call that only the layer itself can judge."""
        given = {**dict(zip(self._names, arguments, strict=False)), **keywords}
        complete = {**self._defaults, **given}
        is_renamed = "cache" in complete and "past_key_values" in complete
        is_sound = len(given) == len(arguments) + len(keywords) and "hidden_states" in given
        return complete if is_sound and not is_renamed else None


def checkpoints_itself(layer: Any) -> str | None:
    is_on = getattr(layer, "gradient_checkpointing", False) and layer.training
    return "its own forward does the checkpointing" if is_on and torch.is_grad_enabled() else None


class FusedResidual(Swap):
    """For a layer that cannot run whole, such as one with an adapter on a projection."""

    def __init__(self, layer: Any, kernels: Kernels, architecture: Architecture) -> None:
        guard.require_stock(layer)
        norm = layer.post_attention_layernorm
        if identify(norm) != (architecture, "RMSNorm"):
            raise guard.UnsupportedError("its post_attention_layernorm was replaced")
        self._norm = Norm(norm, kernels, architecture, "fused_add_rmsnorm", residual="return")
        self.kernel_name, self._arguments = self._norm.kernel_name, LayerArguments(layer)
        settings = {"": (), "post_attention_layernorm": (architecture.eps_name,)}
        self.watch = guard.Watch(layer, settings)
        probes.require_residuals(layer, kernels, architecture)

    def objection(self, layer: Any) -> str | None:
        return super().objection(layer) or checkpoints_itself(layer)

    def attempt(self, patch: Patch, layer: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if (given := self._arguments.by_name(arguments, keywords)) is None:
            return Declined("it was called with unusual arguments")
        x, norm = given.pop("hidden_states"), layer.post_attention_layernorm
        if (reason := guard.tensors(x, norm.weight)) is not None:
            return Declined(reason)

        branch, _ = layer.self_attn(hidden_states=layer.input_layernorm(x), **given)
        fused = self._norm.normalize(patch, (branch, x), norm.weight)
        if isinstance(fused, Declined):
            patch.count_fallback(layer, fused.reason)
            x = x + branch
            return x + layer.mlp(norm(x))
        normalized, x = fused
        return x + layer.mlp(normalized)
