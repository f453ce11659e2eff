"""What the harnesses of attention over a cache share."""

from collections.abc import Mapping, Sequence
from typing import Any

from kgen.kit import tensors as kinds
from kgen.kit.compare import Tolerance
from kgen.kit.derived import Recipe, SignatureHarness
from kgen.kit.tensors import Values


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


def with_far_pages(near: Mapping[str, Any], table: str, caches: Sequence[str]) -> dict[str, Any]:
    """The same arguments, with all pages past the first cache's element 2^31."""
    skipped = 2**31 // near[caches[0]][0].numel()
    far = {**near, table: near[table] + skipped}
    for name in caches:
        pages, *page = near[name].shape
        far[name] = near[name].new_empty(skipped + pages, *page)
        far[name][skipped:] = near[name]
    return far
