"""The transition in torch, and what it adds to the cases that its signatures give."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F

from kgen.kit import far_rows
from kgen.kit import tensors as kinds
from kgen.kit.dtypes import DType
from kgen.kit.harness import Case, Compiled, Implementation, Promise, Reach, Workload
from kgen.kit.pairs.harness import PairHarness, fractions
from kgen.kit.pairs.layers import Layers, RoundedLayers, Weights
from kgen.kit.tensors import Tensors, widen


class Builtin(Layers):
    def run(self, x: torch.Tensor, mask: torch.Tensor | None, weights: Weights) -> torch.Tensor:
        z = self.norm(x, weights, "norm")
        up = self.linear(z, weights, "up")
        hidden = (
            F.silu(self.linear(z, weights, "gate")) * up if self.parameters.gated else up.relu()
        )
        y = self.linear(hidden, weights, "down")
        return y if mask is None else y * mask[..., None].to(y.dtype)


class Reference(Builtin, RoundedLayers):
    def run(
        self, x: torch.Tensor, mask: torch.Tensor | None, weights: Weights, add: bool = False
    ) -> torch.Tensor:
        y = super().run(widen(x), mask, weights)
        return (x + y if add else y).to(x.dtype)


class TransitionHarness(PairHarness):
    bench_sizes = tuple(n * n for n in (256, 384, 512, 768, 1024))
    sample_sizes = (3, 17, 300)
    normal_size, value_size, layout_size = 17, 12, 12

    def reference(self) -> Implementation:
        return Reference(self.parameters)

    def peers(self) -> Mapping[str, Implementation]:
        builtin = Builtin(self.parameters)
        return {"torch": builtin, "torch.compile": Compiled(builtin)}

    def workload(self, size: int) -> Workload:
        """As a model calls it: with no mask, and with weights that were packed before."""
        p, recipe = self.parameters, self.recipe(size).but(dtypes={"mask": None})
        flops = self.passes * 2 * size * p.dim * p.hidden_dim * (2 + p.gated)
        case = self._as_in_a_model(self.describe(size), recipe)
        return replace(super().workload(size), case=case, matrix_flops=flops)

    def own_cases(self, limits: Sequence[int]) -> Iterator[Case]:
        small = self.recipe(self.value_size)
        fractional = small.but(values={"mask": fractions}, dtypes={"mask": DType.BFLOAT16})
        yield self.case("fractional mask", fractional)
        yield self.case(
            "large activations", small.but(values={"norm.weight": kinds.normal(scale=8)})
        )
        added = self.recipe(259).but(scalars={"add": True}, layouts={"x": kinds.padded_rows})
        yield self.case("several programs, added to a strided x", added)
        if self.parameters.backward:
            chunks = self.recipe(8200).but(scalars={"add": True})
            yield self.gradient_case("gradients: several chunks", chunks, compiled=False)
        yield self.case("many rows", self.recipe(70_001), reach=Reach.GPU)

    def own_promises(self) -> Iterator[Promise]:
        yield Promise("past 2^31 elements", self._many_rows, Reach.THOROUGH)

    def _many_rows(self, module: Implementation, tensors: Tensors) -> None:
        arguments = self.recipe(far_rows.PERIOD).arguments(tensors)
        far_rows.expect_same_to_the_end(module.run, arguments, ("x", "mask"))
