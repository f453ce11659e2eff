"""Low-rank adapters in torch, on layers of different widths."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import triton

from kgen.families.lora.parameters import LoraParameters
from kgen.kit import far_rows
from kgen.kit import tensors as kinds
from kgen.kit.compare import Tolerance
from kgen.kit.derived import Recipe, SignatureHarness
from kgen.kit.harness import Case, Implementation, Promise, Reach
from kgen.kit.signature import Signature
from kgen.kit.tensors import Tensors, Values, widen

_ACTIVATIONS: dict[str, Any] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}
_TESTED_WIDTHS = {"n": 144, "n0": 144, "n1": 48, "n2": 33, "n3": 1}
_LONGEST_INTERPRETED = 1100


class LoraHarness(SignatureHarness):
    parameters: LoraParameters
    sample_sizes = (1, 70, 600)

    def run(self, x: torch.Tensor, *arguments: Any) -> Any:
        """It rounds the operands of both products, and applies the norm's scale between them."""
        p, results, factor, weight = self.parameters, [], torch.ones(()), torch.ones(())
        if p.normalizes:
            factor = torch.rsqrt(widen(x).square().mean(1, keepdim=True) + p.eps)
            weight = widen(arguments[-1]) + p.weight_offset
        for index in range(p.adapters):
            y, A, B, scale = arguments[4 * index : 4 * index + 4]
            low_rank = F.linear(widen(x), widen((A * weight).to(x.dtype))) * factor
            result = y + scale * F.linear(widen(low_rank.to(x.dtype)), widen(B.to(x.dtype)))
            results.append(result if p.activation else y.copy_(result))
        if p.activation:
            return (_ACTIVATIONS[p.activation](results[0]) * results[1]).to(x.dtype)
        return tuple(results) if p.adapters > 1 else results[0]

    def shrunk(self) -> Mapping[str, int]:
        is_long = triton.knobs.runtime.interpret and self.parameters.k > _LONGEST_INTERPRETED
        return {"K": _LONGEST_INTERPRETED} if is_long else {}

    def recipe(self, size: int, signature: Signature | None = None, shrunk: bool = True) -> Recipe:
        """In a workload, each layer has about as many outputs as inputs."""
        recipe = super().recipe(size, signature, shrunk)
        square = dict.fromkeys(_TESTED_WIDTHS, -(-self.parameters.k // 16) * 16)
        widths = _TESTED_WIDTHS if shrunk else square
        return recipe.but(lengths={n: widths[n] for n in widths.keys() & recipe.lengths.keys()})

    def usual_values(self, recipe: Recipe) -> Mapping[str, Values]:
        """So that an adapter adds about as much as its layer gave."""
        scales = {"A": self._depth(recipe) ** -0.5, "B": self.parameters.rank**-0.5}
        numbers = range(self.parameters.adapters)
        return {f"{name}{i}": kinds.normal(scale=scales[name]) for name in scales for i in numbers}

    def extremes(self) -> Mapping[str, Values]:
        """The product of two large halves would leave float16's range."""
        return {
            "tiny values": kinds.normal(scale=1e-3),
            "large values": kinds.normal(scale=20.0),
            "offset mean": kinds.normal(mean=10.0),
            "zeros": kinds.constant(0.0),
            "NaN and infinity": kinds.with_non_finite,
        }

    def tolerance(self, recipe: Recipe) -> Tolerance:
        """Of a float32 sum in another order."""
        return Tolerance(noise=max(8, math.sqrt(self._depth(recipe))) * 2.0**-23)

    def own_cases(self, limits: Sequence[int]) -> Iterator[Case]:
        yield self.case("several blocks of rows", self.recipe(37), everywhere=True)

    def own_promises(self) -> Iterator[Promise]:
        yield Promise("past 2^31 elements", self._many_rows, Reach.THOROUGH)

    def _depth(self, recipe: Recipe) -> int:
        return recipe.signature.tensors["x"].shape(recipe.lengths)[1]

    def _many_rows(self, module: Implementation, tensors: Tensors) -> None:
        """One tile takes both calls, so their bits agree."""
        recipe = self.recipe(far_rows.PERIOD * 100)
        by_row = [n for n, t in recipe.signature.tensors.items() if t.shapes[0][0].name == "rows"]
        far_rows.expect_same_to_the_end(module.run, recipe.arguments(tensors), by_row)
