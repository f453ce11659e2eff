"""What the matrix product adds to the cases and workloads that its signature gives."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import triton

from kgen.families.gemm import shrinking
from kgen.families.gemm.backward_reference import DifferentiableReference
from kgen.families.gemm.gemv import most_rows
from kgen.families.gemm.parameters import GemmParameters, Product
from kgen.families.gemm.properties import GemmProperties
from kgen.families.gemm.reference import Builtin, Linear, Reference
from kgen.kit import tensors as kinds
from kgen.kit.compare import Tolerance
from kgen.kit.derived import Recipe, SignatureHarness
from kgen.kit.harness import Call, Case, Compiled, Harness, Implementation, Promise, Reach, Workload
from kgen.kit.tensors import Tensors, Values

_LARGEST_INTERPRETED_B = 2**27


class ProductHarness(SignatureHarness):
    """What does not depend on how the weights are stored."""

    # The batches that FlashInfer-Bench recorded for Llama 3.1 8B.
    bench_sizes = (
        *(1, 2, 4, 7, 8, 15, 16, 24, 32, 35, 40, 48, 56, 64, 70),
        *range(72, 257, 8),
        *(972, 2053, 2379, 8192),
    )
    sample_sizes = (1, 150, 2053)
    layout_size = 70  # tiles for fewer rows may not use TMA

    parameters: Product

    def __init__(self, parameters: Product) -> None:
        super().__init__(parameters, [parameters.signature])

    def shrunk(self) -> Mapping[str, int]:
        return shrinking.affordable(self.parameters).signature.sizes

    def extremes(self) -> Mapping[str, Values]:
        """The product of two large halves would leave float16's range."""
        return {
            "tiny values": kinds.normal(scale=1e-3),
            "large values": kinds.normal(scale=30.0 if self.parameters.gated else 3e3),
            "heavy tails": kinds.cauchy(scale=0.01),
            "offset mean": kinds.normal(mean=10.0),
            "zeros": kinds.constant(0.0),
            "NaN and infinity": kinds.with_non_finite,
        }

    def tolerance(self, recipe: Recipe) -> Tolerance:
        return Tolerance(noise=_noise(_depth(recipe), self.parameters))

    def workload(self, size: int) -> Workload:
        flops = 2 * size * self.parameters.n * self.parameters.k * self.passes
        return replace(super().workload(size), matrix_flops=flops)

    def cases(self, limits: Sequence[int]) -> Iterator[Case]:
        is_huge = self.parameters.n * self.parameters.k > _LARGEST_INTERPRETED_B
        for case in super().cases(limits):
            yield replace(case, reach=Reach.GPU) if is_huge and case.name == "normal" else case

    def several_weights(self, rows: int, **options: Any) -> Iterator[Case]:
        """Like a gate and up, like q, k and v, and with four parts like a delta net's inputs."""
        recipe = self.recipe(rows)
        n = recipe.signature.tensors["B"].shape(recipe.lengths)[0]
        usual = (n // 2,) * 2 if self.parameters.gated else (n - 2 * (n // 6), n // 6, n // 6)
        cuts: dict[str, tuple[int, ...]] = {f"{len(usual)} weights": usual}
        if self.parameters.most_parts == 4:
            second = max(n // 48 * 16, 1)
            for narrow in (4, 48):  # stores are vectors only where all parts are aligned
                parts = (n - second - 2 * narrow, second, narrow, narrow)
                cuts[f"4 weights, two of {narrow} rows"] = parts
        for name, cut in cuts.items():
            if min(cut) > 0:
                yield self.case(f"{rows} rows and {name}", recipe.but(parts=cut), **options)


class GemmHarness(ProductHarness):
    parameters: GemmParameters

    def __init__(self, parameters: GemmParameters) -> None:
        super().__init__(parameters)
        self.normal_size = min(3, most_rows(parameters)) if parameters.early_loads else 3

    def reference(self) -> Implementation:
        return (DifferentiableReference if self.parameters.backward else Reference)(self.parameters)

    def reduced(self) -> Harness | None:
        return _NarrowGemmHarness(self.parameters)

    def gradient_tolerance(self, recipe: Recipe) -> Tolerance:
        """A's gradient is a sum of N terms."""
        usual, n = super().gradient_tolerance(recipe), recipe.lengths["N"]
        assert isinstance(n, int)
        return replace(usual, noise=max(usual.noise, _noise(n, self.parameters)))

    def peers(self) -> Mapping[str, Implementation]:
        p = self.parameters
        if p.epilogue == "none" and p.alpha == 1 and not p.normalizes:
            return {"cuBLAS": Linear()}
        builtin = Builtin(self.parameters)
        return {"torch": builtin, "torch.compile": Compiled(builtin)}

    def usual_values(self, recipe: Recipe) -> Mapping[str, Values]:
        """So that the product is about as large as A."""
        return {"B": kinds.normal(scale=_depth(recipe) ** -0.5)}

    def own_cases(self, limits: Sequence[int]) -> Iterator[Case]:
        broken = self.recipe(self.layout_size).but(values={"A": kinds.with_non_finite})
        yield self.case(f"NaN and infinity in {self.layout_size} rows", broken)
        if self.parameters.gated:
            yield from self._rearranged_halves()
        if self.parameters.early_loads:  # the derived layouts have more rows than its kernel takes
            few, most = self.recipe(2), most_rows(self.parameters)
            for layout in (kinds.padded_rows, kinds.transposed, kinds.misaligned):
                layouts = dict.fromkeys(("A", "B", "residual", "out"), layout)
                yield self.case(f"2 rows, {layout.__name__}", few.but(layouts=layouts))
            for name, values in self.extremes().items():
                yield self.case(f"{most} rows, {name}", self.recipe(most).but(values={"A": values}))
        # Interpreted with one tile across, these end in a wave that is handed on, full, split, and
        # after several groups of rows.
        for rows in (1300, 1500, 1541, 2700):
            recipe = self.recipe(rows)
            yield self.case(f"{rows} rows", recipe, everywhere=rows == 1541, extra=rows < 2700)
        if triton.knobs.runtime.interpret and self.parameters.gated:  # its tiles are half as wide
            narrow = self.recipe(1541).but(lengths={"N": 32, "COLUMNS": 16})
            yield self.case("1541 narrow rows", narrow, since=2)
        # On a GPU, which of those a size meets depends on the tiles, so try each count of them.
        for rows in (1600, *range(1797, 4500, 128)):
            yield replace(self.sample(rows), reach=Reach.GPU)
        # Each tile finds the weight that a block lies in, also those that split K.
        for rows in (*limits, 1541, 4400):
            reach = Reach.GPU if rows > 1541 else Reach.ANYWHERE
            yield from self.several_weights(rows, reach=reach, since=2, extra=rows in limits)

    def _rearranged_halves(self) -> Iterator[Case]:
        """One descriptor reaches both, wherever they lie."""
        recipe = self.recipe(self.layout_size)

        def prepare(order: tuple[int, int], module: Implementation, tensors: Tensors) -> Call:
            arguments = recipe.arguments(tensors)
            for name in arguments.keys() & {"B", "bias"}:
                arguments[name] = tuple(arguments[name].chunk(2)[index] for index in order)
            return self.call(module, recipe.but(parts=(1, 1)), tensors, arguments)

        for name, order in {"up before the gate": (1, 0), "one weight twice": (0, 0)}.items():
            yield replace(self.case(name, recipe, since=2), prepare=partial(prepare, order))

    def own_promises(self) -> Iterator[Promise]:
        p = self.parameters
        return GemmProperties(p, self).all(not p.coerce, p.batch_invariant)


class _NarrowGemmHarness(GemmHarness):
    def shrunk(self) -> Mapping[str, int]:
        return shrinking.narrow(self.parameters).signature.sizes


def _noise(terms: int, p: Product) -> float:
    """Of a float32 sum in another order. Tensor cores also truncate every 16 terms."""
    return max(4, math.sqrt(terms), terms / 64 * (p.dtype.itemsize == 2)) * 2.0**-23


def _depth(recipe: Recipe) -> int:
    return recipe.signature.tensors["A"].shape(recipe.lengths)[-1]
