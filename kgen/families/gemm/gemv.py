"""The tiles of the GEMV, which takes up to four rows without tensor cores. Its stage is `rows`."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from kgen.families.gemm.parameters import GemmParameters
from kgen.kit import fields
from kgen.kit.buckets import Bucket
from kgen.kit.family import Stage, next_power_of_two, num_warps_field, pdl_field
from kgen.kit.targets import Target

_MOST_STEPS = 64  # the loop is unrolled
_WARP_COLUMNS = 256  # eight for each thread


def most_rows(p: GemmParameters) -> int:
    """At four rows the multiplications start to count, unless a launch is short anyway."""
    return 4 if p.n * p.k <= 2**24 else 2


@dataclass(frozen=True)
class GemvTile:
    block_rows: int = fields.power_of_two("Rows of A in a program.", 1, 4)
    block_n: int = fields.power_of_two("Columns of the output in a program.", 1, 256)
    block_k: int = fields.power_of_two("Columns of A and B in one step.", 16, 8192)
    num_warps: int = num_warps_field()
    pdl: bool = pdl_field()


class GemvStage(Stage[GemvTile]):
    name = "rows"
    tile_type = GemvTile
    templates = ("gemm/gemv.py.jinja",)

    def __init__(self, parameters: GemmParameters) -> None:
        self._parameters = parameters
        self.buckets = [Bucket(n, (n,)) for n in (1, 2, 4) if n <= most_rows(parameters)]

    def heuristic(self, target: Target, bucket: Bucket) -> GemvTile:
        """Small programs leave room for those of the next kernel, but long rows need long steps."""
        p, rows = self._parameters, bucket.sizes[0]
        is_wide = rows == 2 and p.n > 8192 and 2048 <= p.k <= 5120  # more columns share A's rows
        if p.k > 4096 and not is_wide:
            is_longest = (p.k > 8192 and rows == 1) or p.k > _MOST_STEPS * 2048
            block_k, warps = 4096 if is_longest else 2048, 4
        elif p.k > 1024 and -p.k % 2048 <= -p.k % 1024 and rows == 1 and self._takes_long_steps:
            block_k, warps = 2048, 8
        else:
            block_k = min(max(next_power_of_two(p.k), 16), 1024)
            warps = 2 if block_k == 2 * _WARP_COLUMNS else 4  # so that they all lie along K
        elements = 8192 if is_wide or block_k >= 2048 else 4096
        if not target.pdl:  # no kernel waits beside this one
            elements, warps = 16_384, 8
        block_n = min(elements // block_k // p.products, next_power_of_two(p.columns), 256)
        return GemvTile(rows, block_n, block_k, warps, target.pdl)

    @property
    def _takes_long_steps(self) -> bool:
        """A weight so small that all of it is loaded before the wait gains from a single step."""
        p = self._parameters
        return p.n * p.k <= 2**22 or not (p.gated or (p.k == 2048 and p.n > 8192))

    def candidates(self, target: Target, bucket: Bucket) -> Iterator[GemvTile]:
        """All warps lie along K, so that no block passes through shared memory."""
        p, rows = self._parameters, bucket.sizes[0]
        if p.k <= 2 * _WARP_COLUMNS:
            yield from (GemvTile(rows, n, 2 * _WARP_COLUMNS, 2, target.pdl) for n in (2, 4, 8))
        for block_k, block_n, warps in product((1024, 2048, 4096), (1, 2, 4, 8), (4, 8)):
            per_thread = block_n * p.products * block_k // (warps * target.warp_size)
            is_filled = warps * _WARP_COLUMNS <= block_k <= max(next_power_of_two(p.k), 1024)
            if 32 <= per_thread <= 64 and is_filled and (rows == 1 or block_k < 4096):
                yield GemvTile(rows, block_n, block_k, warps, target.pdl)

    def why_invalid(self, tile: GemvTile, target: Target) -> str | None:
        if self._parameters.k > _MOST_STEPS * tile.block_k:
            return f"block_k must be at least a {_MOST_STEPS}th of k"
        if tile.block_n * tile.block_k * self._parameters.products > 2**17:
            return "its weights need more registers than there are"
        return super().why_invalid(tile, target)
