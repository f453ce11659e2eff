"""An RMSNorm, down to the order in which it rounds."""

from collections.abc import Mapping
from typing import Any

import torch

from ..architectures import Architecture
from ..kernels import Kernels
from . import comparison, copies


def require_norm(norm: Any, kernels: Kernels, architecture: Architecture) -> None:
    def probe() -> None:
        if not computes(norm, getattr(norm, architecture.eps_name), architecture.norm_parameters):
            raise comparison.MismatchError("its result differs")

    comparison.require(norm, probe, kernels)


def computes(norm: Any, eps: float, parameters: Mapping[str, Any]) -> bool:
    """Whether it gives what an rmsnorm with these parameters does."""
    width = norm.weight.shape[0]
    # Some rows are so small that eps matters, some would reach a clamp, and no mean is 0.
    scales = torch.tensor([max(eps, 1e-12) ** 0.5, 1.0, 1e4], dtype=torch.float64)
    x = ((copies.random(3, 2, 4, width) + 0.5) * scales.view(3, 1, 1, 1)).bfloat16()
    weight = copies.random(width).bfloat16()
    twin = copies.small(norm, weights={"weight": weight})
    vars(twin).update((n, v) for n, v in vars(norm).items() if type(v) is int)  # it keeps its width
    normalized = x.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + eps)
    if "rounding" in parameters:
        normalized = normalized.bfloat16().float()
    expected = (normalized * (weight.float() + parameters.get("weight_offset", 0))).bfloat16()
    got = twin(x.clone())
    is_alike = (got.shape, got.dtype) == (x.shape, x.dtype)
    return is_alike and bool((got != expected).float().mean() < 0.01)
