"""The matrix product in torch, for a call that needs gradients."""

import torch
import torch.nn.functional as F

from kgen.families.gemm.reference import Reference
from kgen.kit.tensors import rounded, widen


class DifferentiableReference(Reference):
    """Whatever a product takes is rounded, in either direction, and so is the one that is kept."""

    def compute(self, *arguments: torch.Tensor) -> torch.Tensor:
        if not any(argument.requires_grad for argument in arguments):
            return super().compute(*arguments)
        p, dtype = self.parameters, arguments[0].dtype
        x, *others = map(widen, arguments)
        if p.normalizes:
            x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + p.eps)
            x = rounded(x, dtype) if p.rounds_early else x
            x = rounded(x * (others.pop() + p.weight_offset), dtype, gradient_to=dtype)
        product = F.linear(x, *others[: 1 + p.bias]) * p.alpha
        if not p.activation:
            return (product + others[-1] if p.adds else product).to(dtype)
        gate, *up = rounded(product, dtype, gradient_to=dtype).chunk(p.products, dim=-1)
        return (self.activate(gate) * up[0] if up else self.activate(gate)).to(dtype)
