"""Norms and linear layers in torch, for a reference that rounds as 16-bit products do."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F

from kgen.kit.compare import Tolerance
from kgen.kit.dtypes import DType
from kgen.kit.tensors import torch_dtype

Weights = Mapping[str, torch.Tensor]
Rounder = Callable[[torch.Tensor], torch.Tensor]


def tolerance(narrowest: int, compute_dtype: DType) -> Tolerance:
    """The kernels round at other points than a reference, and round 16-bit weights once more.

    So the two errors are alike in size but independent. Over a few channels their ratio varies
    widely from one input to the next, and narrow layers get a quarter of an epsilon on top.
    """
    if narrowest >= 128:
        return Tolerance(rms=1.5, max=4.0)
    eps = torch.finfo(torch_dtype(compute_dtype)).eps
    return Tolerance(rms=2.0, max=5.0, noise=Tolerance.noise + eps / 4)


class Layers:
    """Torch's own operators, in x's dtype."""

    def __init__(self, parameters: Any) -> None:
        self.parameters = parameters

    def norm(self, x: torch.Tensor, weights: Weights, layer: str) -> torch.Tensor:
        weight, bias = (weights[f"{layer}.{part}"].to(x.dtype) for part in ("weight", "bias"))
        return F.layer_norm(x, x.shape[-1:], weight, bias, self.parameters.eps)

    def linear(self, x: torch.Tensor, weights: Weights, layer: str) -> torch.Tensor:
        weight, bias = weights[f"{layer}.weight"].to(x.dtype), weights.get(f"{layer}.bias")
        bias = None if bias is None else bias.to(x.dtype)
        return self.round_gradient(F.linear(self.round(x), self.round(weight), bias))

    def round(self, value: torch.Tensor) -> torch.Tensor:
        return value

    def round_gradient(self, value: torch.Tensor) -> torch.Tensor:
        """For a product's result, whose gradient is an operand of the backward products."""
        return value


class RoundedLayers(Layers):
    """In float32 they round the operands of each matrix product, and in float64 nothing."""

    def __init__(self, parameters: Any, grid: float = 1.0) -> None:
        super().__init__(parameters)
        self._grid = grid

    def rounded_otherwise(self) -> list[Any]:
        """Over a few channels, one set of rounding errors says little of how large they can be."""
        return self.on_other_grids() if self.parameters.narrowest < 32 else []

    def on_other_grids(self) -> list[Any]:
        """Each rounds as finely, but to other values."""
        return [type(self)(self.parameters, 2 ** (n / 17)) for n in range(1, 17)]

    def round(self, value: torch.Tensor) -> torch.Tensor:
        rounded: torch.Tensor = _Rounding.apply(value, self._rounded, self._rounded)
        return rounded

    def round_gradient(self, value: torch.Tensor) -> torch.Tensor:
        return _Rounding.apply(value, torch.clone, self._rounded) if value.requires_grad else value

    def _rounded(self, value: torch.Tensor) -> torch.Tensor:
        """To compute_dtype's precision but not its range, since overflow is no excuse."""
        if value.dtype == torch.float64:
            return value
        mantissa, exponent = torch.frexp(value * self._grid)
        rounded = mantissa.to(torch_dtype(self.parameters.compute_dtype))
        return torch.ldexp(rounded.float(), exponent) / self._grid


class _Rounding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: torch.Tensor, forward: Rounder, backward: Rounder) -> torch.Tensor:
        ctx.rounder = backward
        return forward(value)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return ctx.rounder(gradient), None, None
