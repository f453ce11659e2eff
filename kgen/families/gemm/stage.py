"""The buckets of M, and the rules for their tiles."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import pairwise
from typing import Any

from kgen.families.gemm.hopper import HopperTiles
from kgen.families.gemm.parameters import GemmParameters
from kgen.families.gemm.plain import PlainTiles
from kgen.families.gemm.tile import MOST_SUMS_PER_THREAD, Tile
from kgen.kit.buckets import Bucket
from kgen.kit.family import Stage, next_power_of_two
from kgen.kit.targets import Target

# Each is a height that one, two or four tiles fill exactly.
_LIMITS = (16, 32, 64, 96, 128, 160, 192, 256, 320, 384, 512, 640, 768, 1024, 1152, 1280)
# Beyond this, persistent programs win unless a tile happens to fill one wave. Tuning finds those.
_PREFILL_ROWS = 1024
_CUBLAS_BEYOND_ROWS = 256  # smaller calls gain from overlapping launches, which cuBLAS breaks
_LAST = Bucket(None, (3000, 6000))


class GemmStage(Stage[Tile]):
    name = "gemm"
    tile_type = Tile
    buckets = (
        Bucket(_LIMITS[0], (2, _LIMITS[0])),
        *(Bucket(limit, (before + 8, limit)) for before, limit in pairwise(_LIMITS)),
        Bucket(1536, (_LIMITS[-1] + 8, 1536), cut_from=_LAST),  # a wave of 256 x 192 at N = 4096
        _LAST,
    )

    def __init__(self, parameters: GemmParameters) -> None:
        self._parameters = parameters
        self._prefill: dict[str, Tile] = {}

    def heuristic(self, target: Target, bucket: Bucket) -> Tile:
        if max(bucket.sizes) <= _PREFILL_ROWS:
            return _space(self._parameters, target, bucket).best()
        if target.name not in self._prefill:
            self._prefill[target.name] = _space(self._parameters, target, self.buckets[-1]).best()
        return self._prefill[target.name]

    def candidates(self, target: Target, bucket: Bucket) -> Iterator[Tile]:
        return _space(self._parameters, target, bucket).candidates()

    def offers_cublas(self, target: Target, bucket: Bucket) -> bool:
        is_large = min(bucket.sizes) > _CUBLAS_BEYOND_ROWS
        return is_large and target.is_nvidia and self._parameters.suits_cublas

    def pinned(self, tile: Tile, pins: Mapping[str, Any], target: Target) -> Tile:
        """One pin meets every bucket's tile, so the other fields give way until it fits."""
        p, tile = self._parameters, replace(tile, **{"cublas": False, **pins})

        def giving(name: str, value: int) -> Tile:
            changes: dict[str, Any] = {} if name in pins else {name: value}
            return replace(tile, **changes)

        def halving(name: str, least: int) -> Tile:
            return giving(name, max(next_power_of_two(getattr(tile, name)) // 2, least))

        for side in ("block_n", "block_m"):
            if tile.has_extra_rows and tile.has_extra_columns:
                tile = halving(side, 16)
        if self._spills(tile, target):
            tile = giving("num_warps", 8)
        for side in ("block_n", "block_m") * 4:
            if self._spills(tile, target):
                tile = halving(side, 16)
        for stages, block_k in ((4, 64), (2, 16)):
            while tile.shared_memory(p.operands) > target.shared_memory:
                if tile.num_stages > stages and "num_stages" not in pins:
                    tile = giving("num_stages", tile.num_stages - 1)
                elif tile.block_k > block_k and "block_k" not in pins:
                    tile = halving("block_k", block_k)
                else:
                    break
        return tile

    def why_invalid(self, tile: Tile, target: Target) -> str | None:
        p = self._parameters
        if tile.has_extra_columns and (tile.has_extra_rows or p.gated):
            beside = "with a gated epilogue" if p.gated else "unless block_m is one"
            return f"block_n must be a power of two {beside}"
        if tile.split_k > 1 and p.batch_invariant:
            return "batch_invariant needs split_k = 1"
        if tile.cublas and not (p.suits_cublas and target.is_nvidia):
            return "cublas needs an NVIDIA GPU, 16 bits, and no epilogue, alpha or batch_invariant"
        if tile.tma and not target.tma:
            return "tma needs sm_90 or later"
        if tile.tma and not p.aligned:
            return "tma needs rows of a multiple of 16 bytes"
        if (needed := tile.shared_memory(p.operands)) > target.shared_memory:
            return f"it needs {needed:,} B of shared memory, of {target.shared_memory:,}"
        if self._spills(tile, target):
            return "its sums need more registers than there are"
        return super().why_invalid(tile, target)

    def _spills(self, tile: Tile, target: Target) -> bool:
        threads = min(tile.num_warps * target.warp_size, 256)  # more have fewer registers each
        return tile.accumulators(self._parameters.operands) > MOST_SUMS_PER_THREAD * threads


def _space(parameters: GemmParameters, target: Target, bucket: Bucket) -> HopperTiles | PlainTiles:
    if target.architecture == "sm_90" and parameters.dtype.itemsize == 2 and parameters.aligned:
        return HopperTiles(parameters, target, bucket)
    return PlainTiles(parameters, target, bucket)
