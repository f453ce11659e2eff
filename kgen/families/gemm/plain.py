"""Tiles that ask for little: for other GPUs, float32, and operands that are not aligned."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from kgen.families.gemm.parameters import GemmParameters
from kgen.families.gemm.tile import Tile
from kgen.kit.buckets import Bucket
from kgen.kit.family import next_power_of_two
from kgen.kit.targets import Target


class PlainTiles:
    def __init__(self, parameters: GemmParameters, target: Target, bucket: Bucket) -> None:
        self._parameters, self._target = parameters, target
        self._rows = max(bucket.sizes)

    def best(self) -> Tile:
        p = self._parameters
        if p.batch_invariant:
            return self._tile(64, 64, 128, num_stages=3)
        if self._rows <= 16:
            return self._tile(16, 64, 256, num_stages=3)
        # If K is one step, AMD's compiler holds a residual in shared memory beside the operands.
        if self._rows <= 128 or p.dtype.itemsize == 4 or not p.aligned or p.k <= 32:
            return self._tile(64, 64, 128, num_stages=3)
        return self._tile(128, 128, 64, num_stages=4)

    def candidates(self) -> Iterator[Tile]:
        """None if the bits must not change: only one tile for all sizes guarantees that here."""
        p = self._parameters
        if p.batch_invariant:
            return
        tallest = min(next_power_of_two(self._rows), 128)
        heights = sorted({max(tallest // 2, 16), tallest})
        widths = (32, 64, 128) if tallest <= 64 else (64, 128, 256)
        for height, width, step_bytes in product(heights, widths, (64, 128, 256)):
            tile = self._tile(height, width, step_bytes, num_stages=4)
            if 16_384 <= tile.step_bytes(p.operands) <= 49_152:
                yield tile
                yield replace(tile, num_stages=3, split_k=1)

    def _tile(self, height: int, rows_of_b: int, step_bytes: int, num_stages: int) -> Tile:
        p = self._parameters
        block_k = min(step_bytes // p.dtype.itemsize, max(next_power_of_two(p.k), 16))
        return Tile(
            block_m=height,
            block_n=rows_of_b // p.products,
            block_k=block_k,
            split_k=1 if p.batch_invariant else min(max(p.k // 1024, 1), 8),
            num_warps=8 if height * rows_of_b > 128 * 128 else 4,
            num_stages=num_stages,
            tma=self._target.tma and p.aligned and p.dtype.itemsize == 2 and self._rows > 16,
            persistent=False,
            pdl=self._target.pdl,
            early_launch=False,
        )
