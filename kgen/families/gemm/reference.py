"""The matrix product in torch."""

import math

import torch
import torch.nn.functional as F

from kgen.families.gemm.parameters import Product
from kgen.kit.tensors import torch_dtype, widen


class Builtin:
    """What one would write in torch: cuBLAS, then the epilogue. A peer, not the definition."""

    def __init__(self, parameters: Product) -> None:
        self.parameters = parameters

    def run(self, *arguments: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        result = self.compute(*arguments)
        return result if out is None else out.copy_(result)

    def compute(self, *arguments: torch.Tensor) -> torch.Tensor:
        p = self.parameters
        if p.normalizes:
            arguments = (self.normalize(arguments[0], arguments[-1]), *arguments[1:-1])
        product = F.linear(*arguments[: 2 + p.bias])
        if p.alpha != 1:
            product = product * p.alpha
        if p.adds:
            return product + arguments[-1]
        if p.gated:
            gate, up = product.chunk(2, dim=-1)
            return self.activate(gate) * up
        return self.activate(product) if p.activation else product

    def normalize(self, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        p = self.parameters
        return F.rms_norm(x, weight.shape, weight + 1 if p.weight_offset else weight, p.eps)

    def activate(self, x: torch.Tensor) -> torch.Tensor:
        if self.parameters.activation == "silu":
            return F.silu(x)
        if self.parameters.activation == "relu2":
            return x.relu().square()
        return F.gelu(x, approximate="none" if self.parameters.activation == "gelu" else "tanh")


class Linear:
    """cuBLAS with no wrapper, so that its eager time is torch's alone."""

    run = staticmethod(F.linear)


class Reference(Builtin):
    """The definition. It computes in float32, or in float64 if given that, and rounds once.

    The normalized rows are rounded too, since tensor cores take them in the file's dtype.
    """

    def compute(self, *arguments: torch.Tensor) -> torch.Tensor:
        return super().compute(*map(widen, arguments)).to(arguments[0].dtype)

    def normalize(self, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        p = self.parameters
        dtype = x.dtype if x.dtype == torch.float64 else torch_dtype(p.dtype)
        normalized = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + p.eps)
        if p.rounds_early:
            normalized = normalized.to(dtype).to(x.dtype)
        return (normalized * (weight + p.weight_offset)).to(dtype).to(x.dtype)

    def activate(self, x: torch.Tensor) -> torch.Tensor:
        """GELU is spelled out, because on a CPU torch's own turns infinity into NaN."""
        if self.parameters.activation == "gelu":
            return x * 0.5 * (1 + torch.erf(x * 0.5**0.5))
        if self.parameters.activation == "gelu_tanh":
            return x * 0.5 * (1 + torch.tanh((2 / math.pi) ** 0.5 * (x + 0.044715 * x**3)))
        return super().activate(x)
