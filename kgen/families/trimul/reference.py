"""The triangle multiplicative update in torch."""

from collections.abc import Sequence

import torch

from kgen.families.trimul.parameters import TriMulParameters
from kgen.kit.compare import Tolerance
from kgen.kit.pairs import layers
from kgen.kit.pairs.layers import Layers, RoundedLayers, Weights
from kgen.kit.tensors import widen

_EQUATIONS = {"outgoing": "...ikh,...jkh->...ijh", "incoming": "...kih,...kjh->...ijh"}


def tolerance(parameters: TriMulParameters) -> Tolerance:
    return layers.tolerance(parameters.narrowest, parameters.compute_dtype)


class Builtin(Layers):
    """What one would write with torch's own operators, in x's dtype."""

    def run(self, x: torch.Tensor, mask: torch.Tensor | None, weights: Weights) -> torch.Tensor:
        z = self.norm(x, weights, "norm")
        return self.finish(self.product(z, mask, weights), z, weights)

    def product(self, z: torch.Tensor, mask: torch.Tensor | None, weights: Weights) -> torch.Tensor:
        a, b = (self.side(z, mask, weights, name) for name in ("left", "right"))
        return torch.einsum(_EQUATIONS[self.parameters.direction], a, b)

    def side(
        self, z: torch.Tensor, mask: torch.Tensor | None, weights: Weights, name: str
    ) -> torch.Tensor:
        gate = self.linear(z, weights, f"{name}_gate").sigmoid()
        gated = self.linear(z, weights, f"{name}_proj") * gate
        return self.round(gated if mask is None else gated * mask[..., None].to(z.dtype))

    def finish(self, t: torch.Tensor, z: torch.Tensor, weights: Weights) -> torch.Tensor:
        normalized = self.norm(self.round(t), weights, "to_out_norm")
        gate = self.round(self.linear(z, weights, "out_gate")).sigmoid()
        if self.parameters.gates_hidden:
            return self.linear(normalized * gate, weights, "to_out")
        return self.linear(normalized, weights, "to_out") * gate


class Reference(Builtin, RoundedLayers):
    """The definition. It computes in float32, or wholly in float64 if given that.

    In float32 it rounds the operands of each matrix product, and what passes between the stages:
    a, b, t and out_gate's logits. So its error shows what `compute_dtype` costs.
    """

    def run(
        self,
        x: torch.Tensor,
        mask: torch.Tensor | None,
        weights: Weights,
        low_memory: bool = False,
        add: bool = False,
    ) -> torch.Tensor:
        y = super().run(widen(x), mask, weights)
        return (x + y if add else y).to(x.dtype)

    def run_in_place(
        self, x: torch.Tensor, mask: torch.Tensor | None, weights: Weights, add: bool = False
    ) -> torch.Tensor:
        return x.copy_(self.run(x, mask, weights, add=add))

    def sample(
        self,
        x: torch.Tensor,
        mask: torch.Tensor,
        weights: Weights,
        residues: Sequence[int],
        dtype: torch.dtype,
    ) -> torch.Tensor:
        """y[:, i, j] for i and j among these residues, for an x too large to take whole."""
        outgoing = self.parameters.direction == "outgoing"
        rows = (slice(None), residues) if outgoing else (slice(None), slice(None), residues)
        t = self.product(self.norm(x[rows].to(dtype), weights, "norm"), mask[rows], weights)
        z = self.norm(x[:, residues][:, :, residues].to(dtype), weights, "norm")
        return self.finish(t, z, weights)
