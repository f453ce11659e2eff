"""What TriMul adds to the cases and workloads that its signatures give."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from kgen.families.trimul.parameters import TriMulParameters
from kgen.families.trimul.properties import TriMulProperties
from kgen.families.trimul.reference import Builtin, Reference
from kgen.families.trimul.signatures import signatures
from kgen.kit import tensors as kinds
from kgen.kit.derived import Recipe
from kgen.kit.derived.cases import DerivedCases
from kgen.kit.derived.gradient_cases import GradientCases
from kgen.kit.dtypes import DType, Storage
from kgen.kit.harness import Case, Compiled, Implementation, Promise, Reach, Workload
from kgen.kit.pairs.harness import TriangleHarness, fractions, some_lines_masked
from kgen.kit.tensors import Values

# GPU MODE's benchmarks for each dim: N, B, and whether the mask is random bits or all ones.
_COMPETITION = {
    128: [(256, 2, False), (512, 1, False), (768, 1, False), (1024, 1, False)],
    384: [(256, 2, True), (768, 1, True), (1024, 1, False)],
}


class TriMulHarness(TriangleHarness):
    racing_size = 300

    def __init__(self, parameters: TriMulParameters) -> None:
        super().__init__(parameters, signatures(parameters))

    def reference(self) -> Implementation:
        return Reference(self.parameters)

    def peers(self) -> Mapping[str, Implementation]:
        builtin = Builtin(self.parameters)
        return {"torch": builtin, "torch.compile": Compiled(builtin)}

    def usual_values(self, recipe: Recipe) -> Mapping[str, Values]:
        """As in GPU MODE's tests."""
        matrices = {k: s for k, s in self.parameters.weight_shapes.items() if len(s) == 2}
        weights = {key: kinds.normal(scale=shape[0] ** -0.5) for key, shape in matrices.items()}
        return {"mask": kinds.random_bits, **weights}

    def screening(self, sizes: Sequence[int]) -> list[Case]:
        """Two tiles in a row are enough. The second call takes the most shared memory."""
        greedy = self.recipe(150).but(
            layouts={"x": kinds.misaligned}, dtypes={"mask": Storage.INT64}
        )
        return [self.sample(150), self.case("misaligned, integer mask", greedy)]

    def workload(self, size: int) -> Workload:
        """As a model calls it: with weights that were packed before."""
        recipe = self.recipe(size)
        return self._workload(self._as_in_a_model(self.describe(size), recipe), size, 1, recipe)

    def workloads(self) -> Iterator[Workload]:
        p = self.parameters
        if not (p.is_competition_form and p.hidden_dim == 128 and p.dim in _COMPETITION):
            yield from super().workloads()
            return
        for n, batch, masked in _COMPETITION[p.dim]:
            recipe = self._batch(n, batch).but(values={"mask": kinds.constant(1.0)})
            if masked:
                recipe = self._batch(n, batch).but(dtypes={"mask": Storage.INT64})
            case = self._ordinary(f"N = {n}, B = {batch}{', masked' * masked}", recipe)
            yield self._workload(case, n, batch, recipe)

    def cases(self, limits: Sequence[int]) -> Iterator[Case]:
        """Both entry points run the same kernels, so the second has only its host code tried."""
        run, in_place = (DerivedCases(self, signature) for signature in self.signatures[:2])
        yield from run.all(limits)
        if self.parameters.backward:
            yield from GradientCases(self, self.signatures[0]).all()
            yield from self.own_gradient_cases()
        yield from (
            replace(case, compiled=False, everywhere=False)
            for case in (*in_place.sizes(limits), *in_place.layouts())
        )
        yield from self.own_cases(limits)

    def own_cases(self, limits: Sequence[int]) -> Iterator[Case]:
        small, chunked = self.recipe(3), {"low_memory": True}
        fractional = small.but(values={"mask": fractions}, dtypes={"mask": DType.BFLOAT16})
        yield self.case("fractional mask", fractional)
        yield self.case("fully masked rows", self.recipe(4).but(values={"mask": some_lines_masked}))
        yield self.case("all masked", self.recipe(2).but(values={"mask": kinds.constant(0.0)}))
        for name, weights in self._extreme_weights().items():
            yield self.case(name, small.but(values=weights))
        # Past one block of padding and one chunk, and then past one tile in a row.
        yield self.case("two chunks", self._batch(17, 2).but(scalars=chunked))
        in_place = self.recipe(17, self.signatures[1]).but(scalars={"add": True})
        yield self.case("two chunks, added in place", in_place)
        added = self.recipe(17).but(
            scalars=chunked | {"add": True}, layouts={"x": kinds.padded_rows}
        )
        yield self.case("two chunks, added to a strided x", added, since=2)
        yield self.case("N = 66", self.recipe(66), compiled=False)

        for n in (64, 129, 300):
            yield self.case(self.describe(n), self._batch(n, 2), reach=Reach.GPU)
        yield self.case("many chunks", self._batch(300, 2).but(scalars=chunked), reach=Reach.GPU)
        inputs = {name: {"x": values} for name, values in self.extremes().items()}
        for name, values in (inputs | self._extreme_weights()).items():
            yield self.case(
                f"{name}, N = 256", self.recipe(256).but(values=values), reach=Reach.GPU
            )
        yield self.case("past 65,535 products", self._batch(8, 520), reach=Reach.GPU)

    def own_promises(self) -> Iterator[Promise]:
        return TriMulProperties(self.parameters, self).all()

    def _extreme_weights(self) -> dict[str, dict[str, Values]]:
        def projections(left: Values, right: Values | None = None) -> dict[str, Values]:
            sides, parts = {"left_proj": left, "right_proj": right or left}, ("weight", "bias")
            return {f"{side}.{part}": sides[side] for side in sides for part in parts}

        # Of one sign, on an offset z, so that the terms of each sum add up and do not cancel.
        size = 1000 / self.parameters.dim
        large = projections(kinds.normal(size, size)) | {"norm.bias": kinds.constant(1.0)}
        return {
            "sums past float16's range": large,
            "tiny sums": projections(kinds.normal(scale=1e-3)),
            "unequal projections": projections(kinds.normal(scale=1e-10), kinds.normal(scale=1e10)),
            "zero projections": projections(kinds.constant(0.0)),
        }

    def _workload(self, case: Case, n: int, batch: int, recipe: Recipe) -> Workload:
        p = self.parameters
        terms = p.dim * (5 * p.hidden_dim + p.gate_dim) + p.hidden_dim * n
        bytes_moved = recipe.signature.bytes_moved(recipe.lengths)
        return Workload(case, bytes_moved, self.passes * 2 * batch * n * n * terms)
