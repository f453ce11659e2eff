"""What the harnesses of attention over a cache share."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any
from unittest import mock

import torch
import triton

from kgen.kit import tensors as kinds
from kgen.kit.buckets import Size
from kgen.kit.compare import Tolerance
from kgen.kit.derived import Recipe, SignatureHarness
from kgen.kit.harness import Implementation
from kgen.kit.signature import Signature
from kgen.kit.tensors import Tensors, Values


class AttentionHarness(SignatureHarness):
    def extremes(self) -> Mapping[str, Values]:
        """Logits far beyond 100 would leave float32 too few bits for their differences."""
        return {
            "tiny values": kinds.normal(scale=1e-3),
            "large values": kinds.normal(scale=5.0),
            "offset mean": kinds.normal(mean=3.0),
            "zeros": kinds.constant(0.0),
            "NaN and infinity": kinds.with_non_finite,
        }

    def tolerance(self, recipe: Recipe) -> Tolerance:
        """An error in a logit is one in its weight, and there are few rows to average over."""
        return Tolerance(rms=1.5, noise=32 * 2.0**-23)


class StepHarness(AttentionHarness):
    """A size is a batch and a context. One number is a batch."""

    axes = ("batch", "context")
    value_size, layout_size = 4, 2
    longest_tested: int  # tokens in a row of most cases, however long its cache is

    def describe(self, size: Size) -> str:
        return super().describe(size if isinstance(size, tuple) else (size, 512))

    def recipe(self, size: Size, signature: Signature | None = None, shrunk: bool = True) -> Recipe:
        """Workloads have full rows. Other cases have short ones of different lengths."""
        batch, context = size if isinstance(size, tuple) else (size, 40 if shrunk else 512)
        longest = min(context, self.longest_tested)
        lengths = [longest // (row + 1) if shrunk else context for row in range(batch)]
        return self._with_rows(lengths, context, starts=shrunk)

    def entry(
        self, implementation: Implementation, recipe: Recipe, tensors: Tensors
    ) -> Callable[..., Any]:
        """The interpreter cuts rows as a real GPU would."""
        run = super().entry(implementation, recipe, tensors)
        if isinstance(implementation, ModuleType) and triton.knobs.runtime.interpret:
            return mock.patch.object(implementation, "_multiprocessors", lambda _: 132)(run)
        return run

    def _with_rows(self, lengths: Sequence[int], context: int, starts: bool = False) -> Recipe:
        raise NotImplementedError


@functools.cache
def nan_from(slot: int, axis: int = 1) -> Values:
    """For a cache that has its slots along that axis."""

    def values(empty: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
        empty.normal_(generator=generator).transpose(0, axis)[slot:] = math.nan
        return empty

    return values


def with_far_pages(near: Mapping[str, Any], table: str, caches: Sequence[str]) -> dict[str, Any]:
    """The same arguments, with all pages past the first cache's element 2^31."""
    skipped = 2**31 // near[caches[0]][0].numel()
    far = {**near, table: near[table] + skipped}
    for name in caches:
        pages, *page = near[name].shape
        far[name] = near[name].new_empty(skipped + pages, *page)
        far[name][skipped:] = near[name]
    return far
