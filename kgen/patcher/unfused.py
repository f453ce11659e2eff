"""A decoder layer as its architecture describes it, computed by calling its own modules."""

from typing import Any

import torch

from .architectures import Architecture


def normalized(layer: Any, norm: str | None, x: torch.Tensor) -> torch.Tensor:
    result: torch.Tensor = getattr(layer, norm)(x) if norm else x
    return result


def after_attention(
    layer: Any, architecture: Architecture, x: torch.Tensor, branch: torch.Tensor
) -> torch.Tensor:
    """From the layer's input and its attention's output to the layer's output, without dropout."""

    def added(x: torch.Tensor, branch: torch.Tensor, norm: str | None) -> torch.Tensor:
        branch = normalized(layer, norm, branch)
        return x + (branch * layer.residual_multiplier if architecture.multipliers else branch)

    norms = architecture.norms
    x = added(x, branch, norms.after_attention)
    return added(x, layer.mlp(normalized(layer, norms.before_mlp, x)), norms.after_mlp)
