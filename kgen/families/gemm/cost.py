"""Predicts a tile's time on Hopper, well enough to know which few are worth timing.

The rates are fitted to timings of Llama 3.1 8B's four shapes on an H100.
"""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from kgen.families.gemm.parameters import GemmParameters, Operands
from kgen.families.gemm.tile import Tile

_MEMORY_BYTES_PER_US = 2.9e6  # the whole GPU
_SHORT_READ_BYTES = 6  # a row of B is read in pieces of block_k, and each costs this much more
_LOADED_BYTES_PER_US = 1.4e5  # from L2 into one SM
_PRODUCTS_PER_US = 3.45e6  # one SM's tensor cores
_SMALL_TILE_SLOWDOWN = 4  # with no side of 64, a tile gets the older instructions
_STEP_US = 0.13  # the barriers and waits in one turn of the loop
_NARROWEST_BLOCK = 72  # eight warps take as long over an extra block that is narrower
_TILE_US = 2.0  # to fill the pipeline and to store the result
_EXPOSED = 0.065  # the part of an SM's work that streaming B does not hide
_REDUCTION_US = 0.7
_PARTIAL_BYTES_PER_US = 1.3e6  # written, then read


class Layout(NamedTuple):
    """What a tile does with some batches, whatever N and K are."""

    tile: Tile
    batches: list[tuple[int, int, float]]  # its rows, the tiles down them, and one step's time
    pace_us: float  # one SM's time for a product of one column and one term


def layout(tile: Tile, operands: Operands, sizes: Sequence[int]) -> Layout:
    batches = [(m, math.ceil(m / tile.block_m), _step_us(tile, operands, m)) for m in sizes]
    strip_us = statistics.geometric_mean(down * step_us for _, down, step_us in batches)
    return Layout(tile, batches, strip_us / (tile.block_n * tile.block_k))


def _step_us(tile: Tile, operands: Operands, rows: int) -> float:
    # Where a tile is taller than the batch, TMA is slow to make up the padding.
    padding = max(tile.block_m - rows, 0) * tile.block_k * operands.itemsize
    loaded = tile.step_bytes(operands) + (padding if tile.tma else -padding)
    sides = tile.block_m, tile.block_n
    area = math.prod(map(_widened, sides) if tile.num_warps > 4 else sides)
    products = area * operands.products * tile.block_k
    if max(sides) < 64:
        products *= _SMALL_TILE_SLOWDOWN
    # Work that overlaps takes as long as its slowest part, and longer where two come close.
    times = loaded / _LOADED_BYTES_PER_US, products / _PRODUCTS_PER_US, _STEP_US
    return math.pow(sum(time**4 for time in times), 1 / 4)


class CostModel:
    """For one N and K. Its times are geometric means over a layout's batches."""

    def __init__(self, parameters: GemmParameters, multiprocessors: int) -> None:
        p = parameters
        self._columns, self._k, self._sms = p.columns, p.k, multiprocessors
        self._across = p.tiles_across
        self._streaming_us = p.n * p.k * p.dtype.itemsize / _MEMORY_BYTES_PER_US
        self._short_run = _SHORT_READ_BYTES / p.dtype.itemsize
        self._partial_row_us = 4 * p.n / _PARTIAL_BYTES_PER_US

    def least_us(self, layout: Layout) -> float:
        """If its work were spread evenly. No split of it, and no slower pace, takes less."""
        share_us = layout.pace_us * self._columns * self._k / self._sms
        return _overlapped(share_us + _TILE_US, self._streaming_us)

    def time_us(self, layout: Layout, split_k: int) -> float:
        tile, sms, product = layout.tile, self._sms, 1.0
        across, steps = self._across(tile.block_n), math.ceil(self._k / tile.block_k)
        for rows, down, step_us in layout.batches:
            tiles = down * across
            splits = split_k if tiles * split_k <= sms else sms // tiles or 1
            jobs = tiles * splits
            waves = max(jobs / sms, 1) if tile.persistent else math.ceil(jobs / sms)
            on_one_sm = waves * (math.ceil(steps / splits) * step_us + _TILE_US)
            waste = self._short_run / tile.block_k / min(waves, 2)
            total = _overlapped(on_one_sm, self._streaming_us * (1 + waste))
            if splits > 1:
                total += _REDUCTION_US + splits * rows * self._partial_row_us
            product *= total
        return math.pow(product, 1 / len(layout.batches))


def _overlapped(on_one_sm: float, streaming: float) -> float:
    return math.pow(on_one_sm**6 + streaming**6, 1 / 6) + _EXPOSED * on_one_sm


def _widened(side: int) -> int:
    extra = side - (1 << side.bit_length() - 1)
    return side - extra + max(extra, _NARROWEST_BLOCK) if extra else side
