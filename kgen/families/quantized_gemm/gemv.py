"""The tile of the GEMV, which takes one row without tensor cores. Its stage is `row`."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

from kgen.families.quantized_gemm.parameters import QuantizedParameters
from kgen.kit import fields
from kgen.kit.buckets import Bucket
from kgen.kit.family import Stage, next_power_of_two, num_warps_field, pdl_field
from kgen.kit.targets import Target

# Unrolled further, Triton 3.9 unpacks so many at once that half as many programs fit.
_MOST_INTEGER_STEPS = 2


@dataclass(frozen=True)
class GemvTile:
    block_n: int = fields.power_of_two("Columns of the output in a program.", 1, 256)
    block_k: int = fields.power_of_two("Columns of A and B in one step.", 32, 8192)
    num_warps: int = num_warps_field()
    unroll: int = fields.integer("Steps in one turn of the loop.", 1, 16)
    pdl: bool = pdl_field()


class GemvStage(Stage[GemvTile]):
    name = "row"
    tile_type = GemvTile
    templates = (
        "quantized_gemm/gemv.py.jinja",
        "quantized/vectors.py.jinja",
        "quantized/unpacking.py",
        "quantized/fp4.py",
    )
    buckets = (Bucket(None, (1,)),)

    def __init__(self, parameters: QuantizedParameters) -> None:
        self._parameters = parameters
        self._warp_columns = 32 * 128 // parameters.scheme.bits  # 16 bytes for each thread

    def heuristic(self, target: Target, bucket: Bucket) -> GemvTile:
        """Long rows take long steps, and fewer of them at once."""
        p = self._parameters
        is_long = p.k > 8192
        block_k = 4 * self._warp_columns if is_long else max(min(next_power_of_two(p.k), 2048), 32)
        rows_of_b = 4 if is_long else 64 * 1024 // p.scheme.bits // block_k
        if p.n <= 4096 and not p.gated and not (is_long and p.scheme.bits == 4):
            rows_of_b //= 2  # narrow outputs need more programs
        if not target.pdl:  # no kernel waits beside this one
            rows_of_b = max(rows_of_b, 8)
        return self._tile(target, min(rows_of_b, 256), block_k)

    def candidates(self, target: Target, bucket: Bucket) -> Iterator[GemvTile]:
        """All warps lie along K, so that no block passes through shared memory."""
        p = self._parameters
        for warps, rows_of_b in product((1, 2, 4), (2, 4, 8)):
            if (block_k := warps * self._warp_columns) <= next_power_of_two(p.k):
                tile = self._tile(target, rows_of_b, block_k)
                yield from dict.fromkeys((tile, replace(tile, unroll=1)))

    def why_invalid(self, tile: GemvTile, target: Target) -> str | None:
        if tile.block_n * tile.block_k * self._parameters.products > 2**17:
            return "its weights need more registers than there are"
        return super().why_invalid(tile, target)

    def _tile(self, target: Target, rows_of_b: int, block_k: int) -> GemvTile:
        """Unrolled, all of a program's loads start at once, if their registers are few."""
        p = self._parameters
        steps = -(-p.k // block_k)
        is_unrolled = steps * rows_of_b <= 32 and not (p.gated and p.scheme.in_words)
        if is_unrolled and p.scheme.in_words:
            steps = min(steps, _MOST_INTEGER_STEPS)
        return GemvTile(
            block_n=min(rows_of_b // p.products, next_power_of_two(p.columns)),
            block_k=block_k,
            num_warps=max(block_k // self._warp_columns, 1),
            unroll=steps if is_unrolled else 1,
            pdl=target.pdl,
        )
