"""The tiles of the kernel that uses tensor cores."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from kgen.families.quantized_gemm.parameters import QuantizedParameters
from kgen.kit import fields
from kgen.kit.buckets import Bucket
from kgen.kit.family import Stage, gluon_field, next_power_of_two, num_warps_field, pdl_field
from kgen.kit.targets import Target
from kgen.patcher.quantized.scheme import FP8_STEP

_FP8_ARCHITECTURES = ("sm_89", "sm_90", "sm_100", "sm_103", "sm_120", "sm_121")
_MOST_SUMS_PER_THREAD = 128
_FEWEST_GLUON_ROWS = 512
# On Hopper, the step and the stages by bits and rows. Two programs fit on a multiprocessor.
_SMALL_BATCHES = {(4, 16): (512, 3), (4, 32): (256, 4), (8, 16): (256, 4), (8, 32): (256, 3)}


@dataclass(frozen=True)
class Tile:
    block_m: int = fields.power_of_two("Rows of the output in a tile.", 16, 256)
    block_n: int = fields.power_of_two("Columns of the output in a tile.", 16, 256)
    block_k: int = fields.power_of_two("Columns of A and B in one step.", 32, 512)
    split_k: int = fields.integer("Most parts to cut K into, when tiles are too few.", 1, 16)
    num_warps: int = num_warps_field()
    num_stages: int = fields.integer("Steps that are loaded at once.", 1, 12)
    fp8: bool = fields.flag("Round A, for the FP8 tensor cores. It needs fp8_activations.")
    tma: bool = fields.flag("Load with TMA (sm_90 and later).")
    pdl: bool = pdl_field()
    early_launch: bool = fields.flag("Let the next kernel start at once, not as this one ends.")
    gluon: bool = gluon_field()


def gluon_sides(parameters: QuantizedParameters) -> tuple[int, int]:
    """The rows and the columns of the output in a tile of the Gluon kernel."""
    rows, rows_of_b = (128, 256) if parameters.suits_fp8_cores else (256, 128)
    return rows, rows_of_b // parameters.products


class TileStage(Stage[Tile]):
    name = "gemm"
    tile_type = Tile
    templates = (
        *(
            "quantized_gemm/panels.py.jinja",
            "quantized_gemm/loop.py.jinja",
            "quantized/unpacking.py",
            "quantized/fp4.py",
            "quantized/gluon.py.jinja",
            "quantized_gemm/gluon_fp8.py.jinja",
            "quantized_gemm/gluon_unpacking.py.jinja",
        ),
        *("gemm/scheduler.py.jinja", "gemm/epilogues.py.jinja", "gemm/kernels.py.jinja"),
    )
    buckets = (
        Bucket(16, (2, 16)),
        *(Bucket(limit, (limit,)) for limit in (32, 64, 128, 256, 512)),
        Bucket(None, (1024, 4096)),
    )

    def __init__(self, parameters: QuantizedParameters) -> None:
        self._parameters = parameters

    def heuristic(self, target: Target, bucket: Bucket) -> Tile:
        """The Gluon kernel never splits K, so it needs enough tiles."""
        tile, (height, width) = self._plain(target, bucket), gluon_sides(self._parameters)
        tiles = min(bucket.sizes) // height * math.ceil(self._parameters.columns / width)
        with_gluon = replace(tile, gluon=True)
        pays = min(bucket.sizes) >= _FEWEST_GLUON_ROWS and tiles > target.multiprocessors // 2
        return with_gluon if pays and not self.why_invalid(with_gluon, target) else tile

    def _plain(self, target: Target, bucket: Bucket) -> Tile:
        p, rows = self._parameters, max(bucket.sizes)
        if target.architecture != "sm_90":
            height, is_narrow = 16 if rows <= 16 else 64, rows <= 128 or p.fp8_input
            return self._tile(target, rows, height, 64 if is_narrow else 128, 128, 3)
        if rows <= 32:
            step, stages = (256, 6) if p.fp8_input else _SMALL_BATCHES[p.scheme.bits, rows]
            return self._tile(target, rows, rows, 64 * p.products, step, stages)
        if p.suits_fp8_cores:
            waves = rows * p.n / (128 * 256) / target.multiprocessors
            return self._tile(target, rows, min(rows, 128), 256 if waves > 0.4 else 128, 128, 6)
        height = min(rows, 256 // p.products)
        step = 256 if rows == 64 else 128 if height < 256 else 512 // p.scheme.bits
        return self._tile(target, rows, height, 128 * p.products, step, 5)

    def candidates(self, target: Target, bucket: Bucket) -> Iterator[Tile]:
        p, rows = self._parameters, max(bucket.sizes)
        if rows >= _FEWEST_GLUON_ROWS // 2:
            yield replace(self._plain(target, bucket), gluon=True)
        heights = [rows] if rows <= 64 else [h for h in (64, 128, 256) if min(rows, 256) <= 2 * h]
        steps = (256, 512) if rows <= 32 else (128, 256) if rows <= 128 else (64, 128)
        for height, width, step, stages in product(heights, (64, 128, 256), steps, (3, 6)):
            if 64 * p.products <= width <= (128 * p.products if rows <= 64 else 256):
                yield self._tile(target, rows, height, width, step, stages)

    def pinned(self, tile: Tile, pins: Mapping[str, Any], target: Target) -> Tile:
        if pins.get("gluon") and self._parameters.suits_fp8_cores:
            tile = replace(tile, fp8=True, block_k=FP8_STEP)
        return self._fitted(replace(tile, **pins), target, pins)

    def why_invalid(self, tile: Tile, target: Target) -> str | None:
        p = self._parameters
        if tile.fp8 and not (p.suits_fp8_cores and target.architecture in _FP8_ARCHITECTURES):
            return f"fp8 needs sm_89 or later, fp8_activations, and k in groups of {FP8_STEP}"
        if (tile.fp8 or p.fp8_input) and tile.block_k != FP8_STEP:
            return f"fp8 and fp8_input need block_k = {FP8_STEP}"
        if p.fp8_output and (tile.block_n, tile.split_k) != (FP8_STEP, 1):
            return f"fp8_output needs block_n = {FP8_STEP} and split_k = 1"
        if tile.tma and not (target.tma and p.aligned):
            return "tma needs sm_90 or later, and k to be a multiple of 16"
        if tile.gluon and (not p.aligned or tile.fp8 != p.suits_fp8_cores):
            return "gluon needs k to be a multiple of 16, and fp8 wherever that can be"
        if tile.gluon and tile.fp8 and p.group_size and p.scale_rows < FP8_STEP:
            return f"gluon with fp8 needs group_size = 0, or scale_rows of at least {FP8_STEP}"
        if tile.gluon and p.fp8_output and not tile.fp8:
            return "gluon with fp8_output needs fp8"
        if (needed := self._shared_memory(tile, target)) > target.shared_memory:
            return f"it needs {needed:,} B of shared memory, of {target.shared_memory:,}"
        threads = min(tile.num_warps * target.warp_size, 256)  # more have fewer registers each
        if tile.block_m * tile.block_n * p.products > _MOST_SUMS_PER_THREAD * threads:
            return "its sums need more registers than there are"
        if p.gated and tile.block_n > 128:
            return "block_n is at most 128 with a gated epilogue"
        return super().why_invalid(tile, target)

    def _tile(
        self, target: Target, rows: int, height: int, rows_of_b: int, step: int, stages: int
    ) -> Tile:
        """Up to 32 rows, rounding A would take longer than it saves."""
        p, block_n = self._parameters, rows_of_b // self._parameters.products
        block_n = FP8_STEP if p.fp8_output else block_n
        fp8 = p.suits_fp8_cores and target.architecture in _FP8_ARCHITECTURES
        fp8 &= rows > 32 or p.fp8_input
        block_k = FP8_STEP if fp8 or p.fp8_input else min(step, max(next_power_of_two(p.k), 32))
        is_wide = (height if fp8 else block_n) >= 128 or height * block_n * p.products >= 128 * 128
        tile = Tile(
            block_m=height,
            block_n=block_n,
            block_k=block_k,
            split_k=1 if p.fp8_output else min(max(p.k // 1024, 1), 8),
            num_warps=8 if is_wide else 4,
            num_stages=stages,
            fp8=fp8,
            tma=target.architecture == "sm_90" and p.aligned,
            pdl=target.pdl,
            early_launch=target.pdl and rows <= 64 and p.scheme.bits == 4,
        )
        tile = self._fitted(tile, target, {})
        if target.architecture == "sm_90" and rows > 32:
            # Such a tile has a multiprocessor to itself, so more splits would only make more waves.
            tiles = math.ceil(min(rows, 1024) / height) * math.ceil(p.columns / block_n)
            splits = max(target.multiprocessors // tiles, 1)
            tile = replace(tile, split_k=min(tile.split_k, splits))
        return tile

    def _fitted(self, tile: Tile, target: Target, pins: Mapping[str, Any]) -> Tile:
        """With fewer stages and then shorter steps, until it fits in shared memory."""
        has_fixed_step = tile.fp8 or self._parameters.fp8_input or "block_k" in pins
        while self._shared_memory(tile, target) > target.shared_memory:
            if tile.num_stages > 3 and "num_stages" not in pins:
                tile = replace(tile, num_stages=tile.num_stages - 1)
            elif tile.block_k > 32 and not has_fixed_step:
                tile = replace(tile, block_k=tile.block_k // 2)
            elif tile.num_stages > 1 and "num_stages" not in pins:
                tile = replace(tile, num_stages=tile.num_stages - 1)
            else:
                break
        return tile

    def _shared_memory(self, tile: Tile, target: Target) -> int:
        """At most. Only Hopper is known to keep the unpacked weights in registers."""
        p, rows_of_b = self._parameters, tile.block_n * self._parameters.products
        groups = math.ceil(tile.block_k / (p.group_size or tile.block_k))
        row_of_b = tile.block_k * p.scheme.bits // 8 + groups * (4 + 2 * p.zero_points)
        step = tile.block_m * tile.block_k * (1 if tile.fp8 else 2) + rows_of_b * row_of_b
        unpacked = 0 if tile.fp8 or target.architecture == "sm_90" else 2 * rows_of_b * tile.block_k
        return tile.num_stages * step + unpacked + 1024
