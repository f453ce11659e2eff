"""Predicts a tile's time on Hopper, well enough to know which few are worth timing.

The rates are fitted to timings of Llama 3.1 8B's four shapes on an H100.
"""

import math

from kgen.families.gemm.parameters import GemmParameters
from kgen.families.gemm.tile import Tile

_MEMORY_BYTES_PER_US = 2.9e6  # the whole GPU
_SHORT_RUN_BYTES = 6  # a row of B is read in runs of block_k, and each costs this much more
_LOADED_BYTES_PER_US = 1.4e5  # from L2 into one SM
_PRODUCTS_PER_US = 3.45e6  # one SM's tensor cores
_SMALL_TILE_SLOWDOWN = 4  # with no side of 64, a tile gets the older instructions
_STEP_US = 0.13  # the barriers and waits in one turn of the loop
_NARROWEST_BLOCK = 72  # eight warps take as long over an extra block that is narrower
_TILE_US = 2.0  # to fill the pipeline and to store the result
_EXPOSED = 0.065  # the part of an SM's work that streaming B does not hide
_REDUCTION_US = 0.7
_PARTIAL_BYTES_PER_US = 1.3e6  # written, then read


def time_us(tile: Tile, parameters: GemmParameters, rows: int, multiprocessors: int) -> float:
    p = parameters
    tiles = math.ceil(rows / tile.block_m) * math.ceil(p.columns / tile.block_n)
    splits = max(min(tile.split_k, multiprocessors // tiles), 1)
    waves = tiles * splits / multiprocessors
    waves = max(waves, 1) if tile.persistent else math.ceil(waves)

    steps = math.ceil(math.ceil(p.k / tile.block_k) / splits)
    on_one_sm = waves * (steps * _step_us(tile, p, rows) + _TILE_US)
    run_bytes = tile.block_k * p.dtype.itemsize
    streaming = p.n * p.k * p.dtype.itemsize / _MEMORY_BYTES_PER_US
    streaming *= 1 + _SHORT_RUN_BYTES / run_bytes / min(waves, 2)
    total = _slowest(on_one_sm, streaming, sharpness=6) + _EXPOSED * on_one_sm
    if splits > 1:
        total += _REDUCTION_US + 4 * splits * rows * p.n / _PARTIAL_BYTES_PER_US
    return total


def _step_us(tile: Tile, parameters: GemmParameters, rows: int) -> float:
    # Where a tile is taller than the batch, the copy engine is slow to make up the padding.
    padding = max(tile.block_m - rows, 0) * tile.block_k * parameters.dtype.itemsize
    loaded = tile.step_bytes(parameters) + (padding if tile.tma else -padding)
    sides = tile.block_m, tile.block_n
    area = math.prod(map(_widened, sides) if tile.num_warps > 4 else sides)
    products = area * parameters.products * tile.block_k
    if max(sides) < 64:
        products *= _SMALL_TILE_SLOWDOWN
    times = loaded / _LOADED_BYTES_PER_US, products / _PRODUCTS_PER_US, _STEP_US
    return _slowest(*times, sharpness=4)


def _widened(side: int) -> int:
    extra = side - (1 << side.bit_length() - 1)
    return side - extra + max(extra, _NARROWEST_BLOCK) if extra else side


def _slowest(*times: float, sharpness: int) -> float:
    """Work that overlaps takes as long as its slowest part, and longer where two come close."""
    return float(sum(time**sharpness for time in times) ** (1 / sharpness))
