"""Triangle attention in torch."""

import torch

from kgen.kit.pairs.layers import Layers, RoundedLayers, Weights
from kgen.kit.tensors import widen

_LOGITS_AT_ONCE = 2**26


class Builtin(Layers):
    """As the models write it, with all the logits at once."""

    def run(self, x: torch.Tensor, mask: torch.Tensor | None, weights: Weights) -> torch.Tensor:
        if self.parameters.node == "starting":
            return self.along_rows(x, mask, weights)
        mask = None if mask is None else mask.mT
        return self.along_rows(x.transpose(-2, -3), mask, weights).transpose(-2, -3)

    def along_rows(
        self, x: torch.Tensor, mask: torch.Tensor | None, weights: Weights
    ) -> torch.Tensor:
        z = self.norm(x, weights, "norm")
        return self.update(z, mask, self.pair_bias(z, weights), weights)

    def pair_bias(self, z: torch.Tensor, weights: Weights) -> torch.Tensor:
        bias = self.round(self.linear(z, weights, "to_bias")).movedim(-1, -3).unsqueeze(-4)
        return bias.mT if self.parameters.transpose_bias else bias

    def update(
        self, z: torch.Tensor, mask: torch.Tensor | None, bias: torch.Tensor, weights: Weights
    ) -> torch.Tensor:
        """Of any number of whole rows."""
        p = self.parameters
        q, k, v = (
            self.round(self.linear(z, weights, layer))
            .unflatten(-1, (p.heads, p.head_dim))
            .transpose(-2, -3)
            for layer in ("to_q", "to_k", "to_v")
        )
        kept = None if mask is None else mask[..., None, None, :]
        mixed = self.round(self.core(q, k, v, bias, kept, p.head_dim**-0.5))
        gate = self.linear(z, weights, "gate").sigmoid()
        return self.linear(mixed.transpose(-2, -3).flatten(-2) * gate, weights, "to_out")

    def core(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        bias: torch.Tensor,
        mask: torch.Tensor | None,
        scale: float,
    ) -> torch.Tensor:
        logits = self.round_gradient((q * scale) @ k.mT) + bias
        if mask is not None:
            # Even in float64 this absorbs the logits, as -1e9 does in a model's dtype.
            logits += (mask.to(q.dtype) - 1) * min(1e30, torch.finfo(q.dtype).max / 2)
        return self.round(logits.softmax(-1)) @ v


class Reference(Builtin, RoundedLayers):
    """The definition. In float32 it also rounds what passes between the stages."""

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

    def attend(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        bias: torch.Tensor,
        mask: torch.Tensor | None = None,
        scale: float | None = None,
    ) -> torch.Tensor:
        scale = self.parameters.head_dim**-0.5 if scale is None else scale
        kept = None if mask is None else mask != 0
        return self.core(widen(q), widen(k), widen(v), widen(bias), kept, scale).to(q.dtype)

    def along_rows(
        self, x: torch.Tensor, mask: torch.Tensor | None, weights: Weights
    ) -> torch.Tensor:
        """A few at a time, since the logits of a large N fit no GPU."""
        z = self.norm(x, weights, "norm")
        bias = self.pair_bias(z, weights)
        step = max(_LOGITS_AT_ONCE // max(bias.numel(), 1), 1)
        rows = z.split(step, -3)
        masks = [None] * len(rows) if mask is None else mask.split(step, -2)
        return torch.cat(
            [self.update(*part, bias, weights) for part in zip(rows, masks, strict=True)], -3
        )

    def some_rows(
        self,
        x: torch.Tensor,
        mask: torch.Tensor,
        weights: Weights,
        rows: list[int],
        dtype: torch.dtype,
    ) -> torch.Tensor:
        """These rows of `along_rows`, for an x too large to take whole in this dtype."""
        normalized = (self.norm(part.to(dtype), weights, "norm") for part in x.split(64, -3))
        parts = [self.pair_bias(z, weights) for z in normalized]
        bias = torch.cat(parts, -1 if self.parameters.transpose_bias else -2)
        z = self.norm(x[:, rows].to(dtype), weights, "norm")
        return self.update(z, mask[:, rows], bias, weights)
