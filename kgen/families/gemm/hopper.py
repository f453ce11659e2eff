"""The tiles worth trying for 16-bit products on Hopper, best first by the cost model."""

import functools
import math
import statistics
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from kgen.families.gemm import cost
from kgen.families.gemm.parameters import GemmParameters
from kgen.families.gemm.tile import HEIGHTS, LEFT_SIDES, MOST_SUMS_PER_THREAD, WIDTHS, Tile, swaps
from kgen.family import Bucket, next_power_of_two
from kgen.targets import Target

# Within both of these, a call is so short that the host's time counts too. So it takes no
# descriptors, and a second launch only where the output is too narrow to fill half the GPU.
_SHORT_CALL_ROWS = 64
_SHORT_CALL_WEIGHTS = 2**26

_LAYOUTS_TIMED = 7
_LAYOUTS_VARIED = 3
# No taller, since the rows that pad the last tiles are work for nothing.
_PREFILL = Tile(128, 256, 64, 1, 8, 4, tma=True, persistent=True, pdl=True, eager=False)


class HopperTiles:
    def __init__(self, parameters: GemmParameters, target: Target, bucket: Bucket) -> None:
        self._parameters, self._target, self._bucket = parameters, target, bucket
        self._rows = max(bucket.sizes)
        weights = parameters.n * parameters.k
        self._is_short = self._rows <= _SHORT_CALL_ROWS and weights <= _SHORT_CALL_WEIGHTS

    def best(self) -> Tile:
        return self._ranked[0]

    def candidates(self) -> Iterator[Tile]:
        """The model ranks a tile's sides well, but knows little of its other fields."""
        if self._bucket.limit is None:
            yield from self._ranked[:_LAYOUTS_VARIED]
            return
        for rank, tile in enumerate(self._ranked[:_LAYOUTS_TIMED]):
            yield tile
            if tile.block_k > 64 and tile.num_stages <= 5:
                yield self._pipelined(replace(tile, block_k=tile.block_k // 2))
            if rank < _LAYOUTS_VARIED:
                yield from self._variations(tile)
        prefill = replace(_PREFILL, block_n=_PREFILL.block_n // self._parameters.products)
        if self._rows >= 256 and self._programs(prefill) > self._target.multiprocessors:
            yield replace(prefill, split_k=self._splits(prefill)[0])

    @functools.cached_property
    def _ranked(self) -> list[Tile]:
        def predicted(tile: Tile) -> float:
            sms = self._target.multiprocessors
            times = (cost.time_us(tile, self._parameters, m, sms) for m in self._bucket.sizes)
            return round(statistics.geometric_mean(times), 4)  # the same order on any machine

        return sorted(self._layouts(), key=predicted)

    def _layouts(self) -> Iterator[Tile]:
        p = self._parameters
        # Rows of the output that are not aligned are stored one element, and address, at a time.
        most_sums = MOST_SUMS_PER_THREAD if p.columns * p.dtype.itemsize % 16 == 0 else 64
        for block_m, block_n in product(HEIGHTS, WIDTHS):
            left = block_n if swaps(block_m, block_n) else block_m
            is_small = max(block_m, block_n) <= 32
            warps = 8 if left >= 128 else 2 if is_small and block_n == 16 else 4
            tile = Tile(
                block_m,
                block_n,
                block_k=64,
                split_k=1,
                num_warps=warps,
                num_stages=4,
                tma=not self._is_short,
                persistent=self._bucket.limit is None,
                pdl=True,
                eager=False,
            )
            if (
                (left in LEFT_SIDES or is_small)
                and block_m <= self._rows
                and tile.accumulators(p) <= most_sums * 32 * warps
                and not (p.gated and tile.has_extra_columns)
                and not (tile.persistent and (tile.has_extra_block or block_m > _PREFILL.block_m))
                and tile.shared_memory(p) <= self._target.shared_memory
            ):
                for split_k in self._splits(tile):
                    yield self._completed(replace(tile, split_k=split_k))

    def _splits(self, tile: Tile) -> list[int]:
        p, sms = self._parameters, self._target.multiprocessors
        most = 1 if p.batch_invariant else min(max(p.k // 512, 1), 16)
        if tile.persistent:
            return [most]
        if self._is_short and p.columns >= 16 * sms // 2:
            return [1]
        return sorted({1, max(min(most, sms // self._programs(tile)), 1)})

    def _completed(self, tile: Tile) -> Tile:
        """With the longest step that leaves room for four stages."""
        p, sms = self._parameters, self._target.multiprocessors
        longest = min(next_power_of_two(p.k // 4), 512 if tile.tma else 256)
        steps = [replace(tile, block_k=k) for k in (512, 256, 128) if k <= longest]
        fitting = (t for t in steps if t.shared_memory(p) <= self._target.shared_memory)
        tile = self._pipelined(next(fitting, tile))
        # A kernel that starts early takes SMs as they fall free, so neighbouring tiles no longer
        # land on neighbouring SMs and share their loads. One row of tiles loses little by that.
        eager = self._rows <= min(tile.block_m, 64) and 0.9 < self._programs(tile) / sms <= 2
        return replace(tile, eager=eager)

    def _pipelined(self, tile: Tile) -> Tile:
        """Beyond one wave, two programs on an SM hide each other's starts and ends."""
        shared = self._filling(tile, self._target.shared_memory // 2 - 1024)
        if (
            self._programs(tile) > self._target.multiprocessors
            and not tile.persistent
            and shared.num_stages >= 3
            and tile.accumulators(self._parameters) <= 128 * 160  # or the registers run out
        ):
            return shared
        return self._filling(tile, self._target.shared_memory)

    def _filling(self, tile: Tile, shared_memory: int) -> Tile:
        p = self._parameters
        room = shared_memory - replace(tile, num_stages=0).shared_memory(p)
        useful = 10 if tile.persistent else min(10, max(math.ceil(p.k / tile.block_k), 2))
        return replace(tile, num_stages=min(room // tile.step_bytes(p), useful))

    def _variations(self, tile: Tile) -> Iterator[Tile]:
        if self._rows <= tile.block_m:
            yield replace(tile, eager=not tile.eager)
        if tile.tma and self._rows <= 64 and tile.block_k <= 256:
            yield replace(tile, tma=False)
        if self._programs(tile) > self._target.multiprocessors:
            yield self._filling(tile, self._target.shared_memory)

    def _programs(self, tile: Tile) -> int:
        across = math.ceil(self._parameters.columns / tile.block_n)
        return math.ceil(self._rows / tile.block_m) * across * tile.split_k
