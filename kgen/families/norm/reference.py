"""The norms in torch."""

from typing import Any

import torch
import torch.nn.functional as F

from kgen.families.norm.parameters import NormParameters
from kgen.tensors import torch_dtype, widen


class Reference:
    """The definition. It computes in float32, or wholly in float64 if given that."""

    def __init__(self, parameters: NormParameters) -> None:
        self.parameters = parameters
        self.dtype = torch_dtype(parameters.dtype)
        self.out_dtype = torch_dtype(parameters.out_dtype)

    def run(self, *arguments: torch.Tensor, out: torch.Tensor | None = None) -> Any:
        result, total = self.compute(*arguments)
        if self.parameters.in_place:
            return arguments[0].copy_(result), arguments[1].copy_(total)
        if out is not None:
            result = out.copy_(result)
        return (result, total) if self.parameters.returns_sum else result

    def compute(self, *arguments: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The output, and the rows that were normalized."""
        p = self.parameters
        x, *others = [widen(argument) for argument in arguments]
        if p.fused:
            x = self._round_early(x + others[0])
        if p.centred:
            result = F.layer_norm(x, (p.hidden_size,), others[0], others[1], p.eps)
        else:
            normalized = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + p.eps)
            result = self._round_early(normalized) * (p.offset + others[-1])
        if x.dtype == torch.float64:
            return result, x
        return result.to(self.out_dtype), x.to(self.dtype) if p.returns_sum else x

    def _round_early(self, value: torch.Tensor) -> torch.Tensor:
        return value.to(self.dtype).to(value.dtype) if self.parameters.rounds_early else value


class Builtin(Reference):
    """What one would write with torch's own fused operators. It is a peer, not a definition."""

    def compute(self, *arguments: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        p = self.parameters
        if p.weight_dtype != p.dtype or p.offset:
            return super().compute(*arguments)
        x = arguments[0] + arguments[1] if p.fused else arguments[0]
        if p.centred:
            result = F.layer_norm(x, (p.hidden_size,), arguments[1], arguments[2], p.eps)
        else:
            result = F.rms_norm(x, (p.hidden_size,), arguments[-1], p.eps)
        return result if p.out_dtype == p.dtype else result.to(self.out_dtype), x
