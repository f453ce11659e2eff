"""What triangle attention adds to the cases and workloads that its signatures give."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch

from kgen.families.triangle_attention.properties import AttentionProperties
from kgen.families.triangle_attention.reference import Builtin, Reference
from kgen.kit import tensors as kinds
from kgen.kit.derived import Recipe
from kgen.kit.dtypes import DType
from kgen.kit.harness import Case, Compiled, Implementation, Promise, Reach, Workload
from kgen.kit.pairs.harness import TriangleHarness, fractions, some_lines_masked

# For a softmax that does not subtract its largest logit.
_OUT_OF_RANGE = {
    "exponentials that overflow": {"bias": kinds.normal(mean=100.0)},
    "exponentials that vanish": {"bias": kinds.normal(mean=-100.0)},
    "weighted sums that overflow": {"bias": kinds.normal(mean=78.0), "v": kinds.constant(6e4)},
}


class TriangleAttentionHarness(TriangleHarness):
    def reference(self) -> Implementation:
        return Reference(self.parameters)

    def peers(self) -> Mapping[str, Implementation]:
        builtin = Builtin(self.parameters)
        return {"torch": builtin, "torch.compile": Compiled(builtin)}

    def screening(self, sizes: Sequence[int]) -> list[Case]:
        """The core's tile also serves `attend`, which takes more shared memory."""
        padded = self.recipe(300).but(values={"mask": _padded}, scalars={"add": True})
        wide = self._heads(2, 300, 300).but(dtypes={"bias": DType.FLOAT32})
        return [
            self.sample(150),
            self._ordinary("padded, added", padded),
            self.case("attend", wide),
        ]

    def workload(self, size: int) -> Workload:
        """As a model calls it: on one whole protein, with weights that were packed before."""
        p, hidden = self.parameters, self.parameters.heads * self.parameters.head_dim
        recipe = self.recipe(size).but(values={"mask": kinds.constant(1.0)})
        flops = self.passes * 2 * size * size * (p.dim * (5 * hidden + p.heads) + 2 * size * hidden)
        case = self._as_in_a_model(self.describe(size), recipe)
        return replace(super().workload(size), case=case, matrix_flops=flops)

    def own_cases(self, limits: Sequence[int]) -> Iterator[Case]:
        yield from self._module_cases()
        yield from self._core_cases()
        if self.parameters.backward:
            yield from self.own_gradient_cases()
        chunked, padded = {"low_memory": True}, {"mask": _padded}
        for n in (64, 129, 300):
            yield self.case(self.describe(n), self._batch(n, 2), reach=Reach.GPU)
        long = self._batch(300, 2).but(values=padded)
        yield self.case("padded, N = 300", long, reach=Reach.GPU)
        yield self.case("chunks, N = 300", long.but(scalars=chunked), reach=Reach.GPU)
        for name, values in self.extremes().items():
            recipe = self.recipe(256).but(values={"x": values})
            yield self.case(f"{name}, N = 256", recipe, reach=Reach.GPU)
        yield self.case("past 65,535 rows", self._batch(8, 8200), reach=Reach.GPU)

    def own_promises(self) -> Iterator[Promise]:
        return AttentionProperties(self).all()

    def _module_cases(self) -> Iterator[Case]:
        small = self.recipe(4)
        fractional = small.but(values={"mask": fractions}, dtypes={"mask": DType.BFLOAT16})
        yield self.case("fractional mask", fractional)
        yield self.case("fully masked rows", small.but(values={"mask": some_lines_masked}))
        yield self.case("all masked", small.but(values={"mask": kinds.constant(0.0)}))
        sharp = self.recipe(6).but(values={"to_bias.weight": kinds.normal()})
        yield self.case("large logits", sharp)
        # Past one block of padding, with a last chunk that is shorter than the others.
        chunks = self._batch(17, 2).but(scalars={"low_memory": True, "add": True})
        yield self.case(
            "chunks, added to a strided x", chunks.but(layouts={"x": kinds.padded_rows})
        )
        # Past one block of queries and of keys, in rows with and without masked keys.
        yield self.case("N = 66", self.recipe(66).but(values={"mask": _padded}), compiled=False)

    def _core_cases(self) -> Iterator[Case]:
        long = self._heads(2, 3, 300)
        yield self.case("attend: many keys", long)
        yield self.case("attend: many keys, no mask", long.but(dtypes={"mask": None}))
        yield self.case("attend: padded keys", long.but(values={"mask": _padded}))
        yield self.case("attend: whole blocks", self._heads(1, 260, 32), compiled=False)
        yield self.case("attend: several groups of rows", self._heads(19, 2, 5), compiled=False)
        hidden = long.but(values={"bias": _first_keys_hidden}, dtypes={"mask": None})
        yield self.case("attend: an infinite bias", hidden, compiled=False)
        unmasked = self._heads(1, 3, 300).but(dtypes={"mask": None})
        for name, values in _OUT_OF_RANGE.items():
            yield self.case(f"attend: {name}", unmasked.but(values=values), compiled=False)
        counts = self._heads(2, 2, 9).but(values={"mask": kinds.integers(0, 3)})
        yield self.case("attend: a mask of counts", counts.but(dtypes={"mask": DType.FLOAT32}))

    def _heads(self, rows: int, queries: int, keys: int) -> Recipe:
        return self.recipe(rows, self.signatures[1]).but(lengths={"queries": queries, "keys": keys})


def _padded(empty: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """All ones, but for the last of each row and the last row."""
    empty.fill_(1)[..., -1] = 0
    empty.view(-1, empty.shape[-1])[-1] = 0
    return empty


def _first_keys_hidden(empty: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    empty.normal_(generator=generator)[..., :-9] = -math.inf
    return empty
