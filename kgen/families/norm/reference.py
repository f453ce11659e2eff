"""The norms in torch."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F

from kgen.families.norm.parameters import NormParameters
from kgen.kit.tensors import rounded, torch_dtype, widen


class Reference:
    """The definition. It computes in float32, or wholly in float64 if given that."""

    def __init__(self, parameters: NormParameters, nudge: float = 0.0) -> None:
        self.parameters, self._nudge = parameters, nudge
        self.dtype = torch_dtype(parameters.dtype)
        self.out_dtype = torch_dtype(parameters.out_dtype)

    def at_ties(self) -> list["Reference"]:
        """float32's error in the scale decides which way a normalized value near a tie rounds."""
        nudges = (-(2.0**-21), 2.0**-21) if self.parameters.rounds_early else ()
        return [Reference(self.parameters, nudge) for nudge in nudges]

    def run(self, *arguments: torch.Tensor, out: torch.Tensor | None = None) -> Any:
        result, total = self._compute(*arguments)
        if self.parameters.in_place:
            return arguments[0].copy_(result), arguments[1].copy_(total)
        if out is not None:
            result = out.copy_(result)
        return (result, total) if self.parameters.returns_sum else result

    def _compute(self, *arguments: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The output, and the rows that were normalized."""
        p = self.parameters
        x, *others = [widen(argument) for argument in arguments]
        scale = others.pop() if p.scales else None
        if p.fused:
            x = self._round_early(x + others[0])
        if p.centred:
            result = F.layer_norm(
                x, (p.hidden_size,), others[0], others[1] if p.has_bias else None, p.eps
            )
        else:
            normalized = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + p.eps)
            if self._nudge:
                normalized = normalized * (1 + self._nudge)
            result = self._round_early(normalized) * (p.offset + others[-1])
        if p.adds:
            result = result + others[0]
        if scale is not None:
            result = result * scale
        if x.dtype == torch.float64:
            return result, x
        return result.to(self.out_dtype), x.to(self.dtype) if p.returns_sum else x

    def _round_early(self, value: torch.Tensor) -> torch.Tensor:
        return rounded(value, self.dtype) if self.parameters.rounds_early else value


def builtin(parameters: NormParameters) -> Any:
    """What one would write with torch's own fused operators, or the reference if none fits.

    It is timed from the host too, so nothing stands between the caller and those operators.
    """
    p, shape, eps = parameters, (parameters.hidden_size,), parameters.eps
    out_dtype = torch_dtype(p.out_dtype)

    def layer_norm(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> Any:
        return F.layer_norm(x, shape, weight, bias, eps)

    def rms_norm(x: torch.Tensor, weight: torch.Tensor) -> Any:
        return F.rms_norm(x, shape, weight, eps)

    def add_rms_norm(x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor) -> Any:
        return F.rms_norm(x + residual, shape, weight, eps)

    def add_rms_norm_and_sum(x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor) -> Any:
        total = x + residual
        return F.rms_norm(total, shape, weight, eps).to(out_dtype), total

    if p.weight_dtype != p.dtype or p.offset or p.adds:
        return Reference(p)
    if p.in_place or p.returns_sum:
        return SimpleNamespace(run=add_rms_norm_and_sum)
    run: Callable[..., Any] = layer_norm if p.centred else add_rms_norm if p.fused else rms_norm
    if p.out_dtype == p.dtype:
        return SimpleNamespace(run=run)
    return SimpleNamespace(run=lambda *arguments: run(*arguments).to(out_dtype))
