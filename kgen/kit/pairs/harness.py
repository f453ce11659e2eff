"""The inputs and the tolerance of a module that starts with a LayerNorm."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from kgen.kit import tensors as kinds
from kgen.kit.compare import Tolerance
from kgen.kit.derived import Recipe, SignatureHarness
from kgen.kit.pairs import layers
from kgen.kit.signature import LEADING
from kgen.kit.tensors import Values

_MEAN = 100.0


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


class TriangleHarness(PairHarness):
    """For an x of `[..., N, N, dim]`, whose size is N."""

    bench_sizes = (256, 384, 512, 768, 1001, 1024)
    sample_sizes = (3, 17, 150)
    normal_size, value_size, layout_size = 5, 3, 3
    gradient_size, largest_gradient_size = 9, 150

    def describe(self, size: int) -> str:
        return f"N = {size}"

    def _batch(self, n: int, batch: int) -> Recipe:
        return self.recipe(n).but(lengths={LEADING: (batch,)})


def some_lines_masked(empty: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """As for a protein with missing residues: whole rows and columns are zero."""
    residues = kinds.random_bits(empty[..., 0].clone(), generator)
    return empty.copy_(residues[..., :, None] * residues[..., None, :])


def fractions(empty: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    return empty.uniform_(generator=generator)
