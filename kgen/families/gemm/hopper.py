"""The tiles worth trying for 16-bit products on Hopper, best first by the cost model."""

import bisect
import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from kgen.families.gemm import cost
from kgen.families.gemm.parameters import GemmParameters, Operands
from kgen.families.gemm.tile import HEIGHTS, LEFT_SIDES, MOST_SUMS_PER_THREAD, WIDTHS, Tile, swaps
from kgen.kit.buckets import Bucket
from kgen.kit.family import next_power_of_two
from kgen.kit.targets import Target

# Up to this, a model runs so fast that the host's time counts too. So a call takes no
# descriptors, and a second launch only where the output is too narrow to fill half the GPU.
_SHORT_CALL_ROWS = 64

_LAYOUTS_TIMED = 7
_LAYOUTS_VARIED = 3
# No taller, since the rows that pad the last tiles are work for nothing.
_PREFILL = Tile(128, 256, 64, 1, 8, 4, tma=True, persistent=True, pdl=True, early_launch=False)
# Rows of A and of B. These load less for each product, which saves power, but pad more rows.
_LARGEST = ((256, 192), (192, 256))


class HopperTiles:
    def __init__(self, parameters: GemmParameters, target: Target, bucket: Bucket) -> None:
        p = parameters
        self._parameters, self._target, self._bucket = p, target, bucket
        self._rows, self._columns = int(max(bucket.sizes)), p.columns
        self._is_short = self._rows <= _SHORT_CALL_ROWS
        self._most_splits = 1 if p.batch_invariant else min(max(p.k // 512, 1), 16)
        # Rows of the output that are not aligned are stored an element and address at a time.
        self._stores_vectors = p.columns * p.dtype.itemsize % 16 == 0

    def best(self) -> Tile:
        return next(self._ranked(1))

    def candidates(self) -> Iterator[Tile]:
        """The model ranks a tile's sides well, but knows little of its other fields."""
        if self._bucket.limit is None:
            yield from self._ranked(_LAYOUTS_VARIED)
            yield from self._largest()
            return
        for rank, tile in enumerate(self._ranked(_LAYOUTS_TIMED)):
            yield tile
            if tile.block_k > 64 and tile.num_stages <= 5:
                yield self._pipelined(replace(tile, block_k=tile.block_k // 2))
            if rank < _LAYOUTS_VARIED:
                yield from self._variations(tile)
        block_n = _PREFILL.block_n // self._parameters.products
        prefill = replace(_PREFILL, block_n=block_n)
        if self._rows >= 256 and self._programs(prefill) > self._target.multiprocessors:
            yield replace(prefill, split_k=self._most_splits)

    def _largest(self) -> Iterator[Tile]:
        p = self._parameters
        for block_m, rows_of_b in _LARGEST:
            block_n = rows_of_b // p.products
            tile = replace(_PREFILL, block_m=block_m, block_n=block_n, split_k=self._most_splits)
            if self._stores_vectors and not (p.gated and tile.has_extra_columns):
                yield tile

    def _ranked(self, count: int) -> Iterator[Tile]:
        p = self._parameters
        layouts = _layouts(
            p.operands,
            self._bucket,
            self._target.shared_memory,
            tma=not self._is_short,
            longest_step=min(next_power_of_two(p.k // 4), 256 if self._is_short else 512),
            most_sums=MOST_SUMS_PER_THREAD if self._stores_vectors else 64,
        )
        model = cost.CostModel(p, self._target.multiprocessors)
        ranking: list[tuple[float, int, int, int, Tile]] = []
        for layout in layouts:
            if len(ranking) >= count and model.least_us(layout) > ranking[count - 1][0]:
                break
            tile = layout.tile
            for split_k in self._splits(tile):
                time_us = round(model.time_us(layout, split_k), 4)  # the same on any machine
                bisect.insort(ranking, (time_us, tile.block_m, tile.block_n, split_k, tile))
        for *_, split_k, tile in ranking[:count]:
            yield self._completed(replace(tile, split_k=split_k))

    def _splits(self, tile: Tile) -> tuple[int, ...]:
        sms = self._target.multiprocessors
        if tile.persistent:
            return (self._most_splits,)
        if self._is_short and self._columns >= 16 * sms // 2:
            return (1,)
        filling = min(self._most_splits, sms // self._programs(tile))
        return (1, filling) if filling > 1 else (1,)

    def _completed(self, tile: Tile) -> Tile:
        # A kernel that starts early takes SMs as they fall free, so neighbouring tiles no longer
        # land on neighbouring SMs and share their loads. One row of tiles loses little by that.
        waves = self._programs(tile) / self._target.multiprocessors
        early_launch = self._rows <= min(tile.block_m, 64) and 0.9 < waves <= 2
        return self._pipelined(replace(tile, early_launch=early_launch))

    def _pipelined(self, tile: Tile) -> Tile:
        """Beyond one wave, two programs on an SM hide each other's starts and ends."""
        if (
            self._programs(tile) > self._target.multiprocessors
            and not tile.persistent
            and tile.accumulators(self._parameters.operands) <= 128 * 160  # or registers run out
        ):
            shared = self._filling(tile, self._target.shared_memory // 2 - 1024)
            if shared.num_stages >= 3:
                return shared
        return self._filling(tile, self._target.shared_memory)

    def _filling(self, tile: Tile, shared_memory: int) -> Tile:
        p = self._parameters
        room = shared_memory - tile.shared_memory(p.operands)
        fitting = tile.num_stages + room // tile.step_bytes(p.operands)
        useful = 10 if tile.persistent else min(10, max(math.ceil(p.k / tile.block_k), 2))
        return replace(tile, num_stages=min(fitting, useful))

    def _variations(self, tile: Tile) -> Iterator[Tile]:
        if self._rows <= tile.block_m:
            yield replace(tile, early_launch=not tile.early_launch)
        if self._programs(tile) > self._target.multiprocessors:
            yield self._filling(tile, self._target.shared_memory)

    def _programs(self, tile: Tile) -> int:
        across = self._parameters.tiles_across(tile.block_n)
        return math.ceil(self._rows / tile.block_m) * across * tile.split_k


@functools.cache
def _layouts(
    operands: Operands,
    bucket: Bucket,
    shared_memory: int,
    tma: bool,
    longest_step: int,
    most_sums: int,
) -> list[cost.Layout]:
    """By their pace. Each has the longest step that leaves room for four stages."""
    layouts = []
    for block_m, block_n in product(HEIGHTS, WIDTHS):
        left = block_n if swaps(block_m, block_n) else block_m
        is_small = max(block_m, block_n) <= 32
        warps = 8 if left >= 128 else 2 if is_small and block_n == 16 else 4
        persistent = bucket.limit is None
        tile = Tile(
            block_m, block_n, 64, 1, warps, 4, tma, persistent, pdl=True, early_launch=False
        )
        if (
            (left in LEFT_SIDES or is_small)
            and block_m <= max(bucket.sizes)
            and tile.accumulators(operands) <= most_sums * 32 * warps
            and not (operands.products > 1 and tile.has_extra_columns)
            and not (persistent and (tile.has_extra_block or block_m > _PREFILL.block_m))
            and tile.shared_memory(operands) <= shared_memory
        ):
            longer = (replace(tile, block_k=k) for k in (512, 256, 128) if k <= longest_step)
            tile = next((t for t in longer if t.shared_memory(operands) <= shared_memory), tile)
            layouts.append(cost.layout(tile, operands, bucket.sizes))
    return sorted(layouts, key=lambda layout: layout.pace_us)
