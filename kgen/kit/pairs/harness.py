"""The inputs and the tolerance of a module that starts with a LayerNorm."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch

from kgen.kit import tensors as kinds
from kgen.kit.compare import Tolerance
from kgen.kit.derived import Recipe, SignatureHarness
from kgen.kit.harness import Case, Reach
from kgen.kit.pairs import layers
from kgen.kit.signature import LEADING
from kgen.kit.tensors import Values

_MEAN = 100.0
_FEW_PAIRS = 32


class PairHarness(SignatureHarness):
    def usual_values(self, recipe: Recipe) -> Mapping[str, Values]:
        """Each linear layer keeps the size of its input."""
        matrices = {k: s for k, s in self.parameters.weight_shapes.items() if len(s) == 2}
        weights = {key: kinds.normal(scale=shape[1] ** -0.5) for key, shape in matrices.items()}
        return {"mask": kinds.random_bits, **weights}

    def extremes(self) -> Mapping[str, Values]:
        return {
            "tiny values": kinds.normal(scale=1e-3),
            "heavy tails": kinds.cauchy(scale=2.0),
            "offset mean": kinds.normal(mean=_MEAN),
            "NaN and infinity": kinds.with_non_finite,
        }

    def tolerance(self, recipe: Recipe) -> Tolerance:
        """An offset mean magnifies float32's error in it."""
        usual = layers.tolerance(self.parameters.narrowest, self.parameters.compute_dtype)
        is_offset = any(each is kinds.normal(mean=_MEAN) for each in recipe.values.values())
        return replace(usual, noise=usual.noise + Tolerance.noise * (_MEAN - 1) * is_offset)

    def gradient_tolerance(self, recipe: Recipe) -> Tolerance:
        """Over a few pairs, a handful of roundings decide the error of a weight's gradient."""
        pairs = math.prod(recipe.signature.tensors["x"].shape(recipe.lengths)[:-1])
        return replace(super().gradient_tolerance(recipe), few_terms=pairs <= _FEW_PAIRS)

    def _as_in_a_model(self, name: str, recipe: Recipe) -> Case:
        """Its weights were packed before, unless it trains them."""
        return self._ordinary(name, recipe.but(prepared=not self._differentiates))


class TriangleHarness(PairHarness):
    """For an x of `[..., N, N, dim]`, whose size is N."""

    bench_sizes = (256, 384, 512, 768, 1001, 1024)
    sample_sizes = (3, 17, 150)
    normal_size, value_size, layout_size = 5, 3, 3
    gradient_size, largest_gradient_size = 9, 150

    def describe(self, size: int) -> str:
        return f"N = {size}"

    def own_gradient_cases(self) -> Iterator[Case]:
        small, added = self._batch(4, 2), {"add": True, "low_memory": True}
        recipes = {
            "masked lines": small.but(values={"mask": some_lines_masked}),
            "fractional mask": small.but(values={"mask": fractions}),
            "past one block, added": self.recipe(17).but(scalars=added),
        }
        for name, recipe in recipes.items():
            yield self.gradient_case(f"gradients: {name}", recipe, compiled=False)
        whole = self._batch(128, 2).but(values={"mask": some_lines_masked})
        yield self.gradient_case("gradients: whole blocks", whole, reach=Reach.GPU)

    def _batch(self, n: int, batch: int) -> Recipe:
        return self.recipe(n).but(lengths={LEADING: (batch,)})


def some_lines_masked(empty: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """As for a protein with missing residues: whole rows and columns are zero."""
    residues = kinds.random_bits(empty[..., 0].clone(), generator)
    return empty.copy_(residues[..., :, None] * residues[..., None, :])


def fractions(empty: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    return empty.uniform_(generator=generator)
