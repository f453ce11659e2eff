"""The rotary embedding in torch."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest

import torch

from kgen.families.rope.parameters import RopeParameters
from kgen.kit import far_rows
from kgen.kit.buckets import Size
from kgen.kit.derived import SignatureHarness
from kgen.kit.harness import Case, Implementation, Promise, Reach
from kgen.kit.tensors import Shape, Tensors, contiguous, widen


def normalized(p: RopeParameters, x: torch.Tensor, weight: torch.Tensor | None) -> torch.Tensor:
    """Of `[..., heads, head_dim]`."""
    rows = x.flatten(-2) if p.qk_norm == "all" else x
    rows = rows * torch.rsqrt(rows.square().mean(-1, keepdim=True) + p.eps)
    return (rows if weight is None else rows * (widen(weight) + p.weight_offset)).view(x.shape)


def rotated(
    p: RopeParameters, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor
) -> torch.Tensor:
    """Of `[..., heads, head_dim]`, by angles of `[..., rotary_dim / 2]`."""
    cos, sin = widen(cos).unsqueeze(-2), widen(sin).unsqueeze(-2)
    axis, shape = (-2, (2, -1)) if p.rope == "halves" else (-1, (-1, 2))
    a, b = x[..., : p.rotary_dim].unflatten(-1, shape).unbind(axis)
    turned = torch.stack([a * cos - b * sin, b * cos + a * sin], axis).flatten(-2)
    return torch.cat([turned, x[..., p.rotary_dim :]], -1)


def _between_gates(shape: Shape) -> tuple[Shape, int]:
    """The first half of heads that are twice as long."""
    return contiguous((*shape[:-1], 2 * shape[-1]))


class RopeHarness(SignatureHarness):
    bench_sizes = (1, 64, 2048, 16_384)
    gradient_size = 67

    def run(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        cos: torch.Tensor,
        sin: torch.Tensor,
        *weights: torch.Tensor,
    ) -> tuple[torch.Tensor, ...]:
        p, heads = self.parameters, [widen(q), widen(k)]
        if p.normalizes:
            heads = [normalized(p, x, weight) for x, weight in zip_longest(heads, weights)]
        return tuple(rotated(p, x, cos, sin).to(q.dtype) for x in heads)

    def own_cases(self, limits: Sequence[Size]) -> Iterator[Case]:
        gated = self.recipe(self.layout_size).but(layouts={"q": _between_gates})
        yield self.case("a gate after each query", gated)

    def own_promises(self) -> Iterator[Promise]:
        yield Promise("past 2^31 elements", self._many_rows, Reach.THOROUGH)

    def _many_rows(self, module: Implementation, tensors: Tensors) -> None:
        arguments = self.recipe(far_rows.PERIOD).arguments(tensors)
        far_rows.expect_same_to_the_end(module.run, arguments, ("q", "k", "cos", "sin"))
