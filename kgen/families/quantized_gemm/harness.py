"""What the quantized product adds to the cases that it shares with the dense one."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from kgen.families.gemm.harness import ProductHarness
from kgen.families.gemm.properties import GemmProperties
from kgen.families.quantized_gemm import values as packed
from kgen.families.quantized_gemm.parameters import QuantizedParameters
from kgen.families.quantized_gemm.reference import Dequantized, Unquantized, from_fp8
from kgen.kit import tensors as kinds
from kgen.kit.compare import Tolerance
from kgen.kit.derived import Recipe
from kgen.kit.harness import Call, Case, Implementation, Promise, Reach
from kgen.kit.signature import Tensor
from kgen.kit.tensors import Tensors, Values

_FP8_CORES_NOISE = 2.0**-12  # within a step, Hopper's keep about 14 bits of a sum


@functools.cache
def _scales(size: float) -> Values:
    """Of either sign and far apart, so that a neighbour's is no substitute."""

    def draw(empty: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
        signs = kinds.random_bits(empty.clone(), generator) * 2 - 1
        return empty.uniform_(0.25 * size, 1.5 * size, generator=generator) * signs

    return draw


def _one_outlier(usual: Values, scale: float) -> Values:
    def draw(empty: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
        scales = usual(empty, generator)
        scales[0, 0] = scale
        return scales

    return draw


def _every_fp8_value(empty: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Denormals and NaN too, and each row has values of one size so that none is lost in a sum."""
    codes = torch.arange(len(empty), device=empty.device)[:, None] * 131 % 256
    return codes.to(torch.uint8).view(torch.float8_e4m3fn).float().expand_as(empty)


def _permutation(empty: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    return torch.randperm(len(empty), generator=generator, device=empty.device)


def _with_zero_groups(empty: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    empty.normal_(generator=generator)[..., :128] = 0
    return empty


@dataclass(frozen=True)
class _InBlocks(Recipe):
    """Its parts of the scales have a row for each block of the parts of B."""

    scale_rows: int = 1

    def _tensor(self, tensors: Tensors, name: str, tensor: Tensor) -> Any:
        parts = tuple(-(-rows // self.scale_rows) for rows in self.parts)
        recipe = replace(self, parts=parts) if name == "scales" else self
        return Recipe._tensor(recipe, tensors, name, tensor)


class QuantizedHarness(ProductHarness):
    bench_sizes = (1, 16, 64, 256, 1024, 8192)
    sample_sizes = (1, 20, 600)
    normal_size, racing_size = 1, 1300
    parameters: QuantizedParameters

    def reference(self) -> Implementation:
        return Dequantized(self.parameters)

    def peers(self) -> Mapping[str, Implementation]:
        return {"cuBLAS, 16-bit": Unquantized(self.parameters)}

    def usual_values(self, recipe: Recipe) -> Mapping[str, Values]:
        """So that the product is about as large as A."""
        p, k = self.parameters, recipe.signature.tensors["A"].shape(recipe.lengths)[-1]
        scales = _scales(k**-0.5 / packed.SPREADS[p.weights])
        rounded = {"A": packed.fp8_weights, "a_scales": _scales(1 / packed.SPREADS["fp8"])}
        return {
            "B": packed.weights(p.scheme),
            "scales": packed.fp4_scales(p.weights, k**-0.5) if p.scheme.is_fp4 else scales,
            "row_scales": scales,
            "zeros": kinds.integers(0, 2**p.scheme.bits),
            "order": _permutation,
            **(rounded if p.fp8_input else {}),
        }

    def tolerance(self, recipe: Recipe) -> Tolerance:
        usual = super().tolerance(recipe)
        return replace(
            usual, noise=usual.noise + _FP8_CORES_NOISE * self.parameters.suits_fp8_cores
        )

    def case(self, name: str, recipe: Recipe, **options: Any) -> Case:
        """Parts end where blocks of scales do."""
        rows, total = self.parameters.scale_rows, sum(recipe.parts)
        if rows > 1 and recipe.parts:
            ends = (-(-sum(recipe.parts[:i]) // rows) * rows for i in range(len(recipe.parts)))
            cuts = sorted({*(end for end in ends if end < total), total})
            parts = tuple(end - start for start, end in itertools.pairwise(cuts))
            recipe = _InBlocks(**vars(replace(recipe, parts=parts)), scale_rows=rows)
        case = super().case(name, recipe, **options)
        if not self.parameters.fp8_output:
            return case
        return replace(
            case, prepare=lambda *given: functools.partial(_Product, case.prepare(*given))
        )

    def extremes(self) -> Mapping[str, Values]:
        """FP8 has no room for most of them."""
        if self.parameters.fp8_input:
            return {"every FP8 value": _every_fp8_value}
        return super().extremes()

    def own_cases(self, limits: Sequence[int]) -> Iterator[Case]:
        """The derived ones have too many rows for the GEMV, and too few to be rounded."""
        p, one, many = self.parameters, self.recipe(1), self.recipe(self.layout_size)
        for layout in (kinds.every_other, kinds.misaligned):
            layouts = dict.fromkeys(("A", "residual", "out"), layout)
            yield self.case(f"1 row, {layout.__name__}", one.but(layouts=layouts))
        for name, values in {**self.extremes(), "a group of zeros": _with_zero_groups}.items():
            yield self.case(f"{self.layout_size} rows, {name}", many.but(values={"A": values}))
            values = _one_infinity if values is kinds.with_non_finite else values
            yield self.case(f"1 row, {name}", one.but(values={"A": values}))
        if p.scheme.is_integer:
            yield from map(self._large_scale, (1, self.layout_size))
        elif not p.scheme.is_fp4:
            every = self.recipe(2).but(values={"B": _every_fp8_value})
            yield self.case("every FP8 value", every)
        for rows in (1, *limits, 600):
            yield from self.several_weights(rows)
        for rows in (1300, 2700):
            yield replace(self.sample(rows), reach=Reach.GPU)

    def _large_scale(self, rows: int) -> Case:
        """Its weights only just fit into float16, and small inputs keep their sums there too."""
        p, recipe = self.parameters, self.recipe(rows)
        values = {
            "scales": _one_outlier(recipe.values["scales"], 60_000 / 2**p.scheme.bits),
            "A": kinds.normal(scale=0.004),
            "norm_weight": kinds.normal(mean=-p.weight_offset, scale=0.004),
        }
        return self.case(f"{rows} rows, a large scale", recipe.but(values=values))

    def own_promises(self) -> Iterator[Promise]:
        """They pass results on as inputs, which takes one dtype at both ends."""
        if self.parameters.has_gemv:
            # Only the tiles for many rows round them to FP8.
            alike_from = max(self.sample_sizes) if self.parameters.suits_fp8_cores else 1
            properties = GemmProperties(self.parameters, self, alike_from)
            yield from properties.all(bounds_workspace=False, batch_invariant=False)


class _Product(Mapping[str, torch.Tensor]):
    """Rounding may tip a value or its scale either way, so their product is what is judged.

    It is worked out only when it is read, since the call may be timed. An infinity spoils its
    group, and so counts as NaN.
    """

    def __init__(self, call: Call) -> None:
        self._result = call()

    def __getitem__(self, _: str) -> torch.Tensor:
        values = self._result
        if isinstance(values, tuple):
            values = from_fp8(values[0], values[1], torch.float32)
        return torch.where(values.isfinite(), values, torch.nan)

    def __iter__(self) -> Iterator[str]:
        yield "out * out_scales"

    def __len__(self) -> int:
        return 1


def _one_infinity(empty: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    empty.normal_(generator=generator)[..., -1] = torch.inf
    return empty
