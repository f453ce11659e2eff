"""The transition's tile."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from kgen.families.transition.parameters import WIDEST_BLOCK, TransitionParameters
from kgen.kit import fields
from kgen.kit.buckets import Bucket
from kgen.kit.dtypes import DType
from kgen.kit.family import Stage, num_warps_field
from kgen.kit.pairs import packing
from kgen.kit.pairs.tiles import has_tanh, is_hopper, num_stages_field, tanh_field, why_invalid
from kgen.kit.targets import Target


@dataclass(frozen=True)
class Tile:
    block_rows: int = fields.power_of_two("Rows of x in a program.", 16, 256)
    block_hidden: int = fields.power_of_two("Hidden channels in one step.", 16, WIDEST_BLOCK)
    num_warps: int = num_warps_field()
    num_stages: int = num_stages_field()


@dataclass(frozen=True)
class GatedTile(Tile):
    tanh: bool = tanh_field()


class TransitionStage(Stage[Tile]):
    name = "transition"
    buckets = (Bucket(None, (384**2, 1024**2)),)
    templates = (
        "pairs/rows.py.jinja",
        "pairs/gating.py.jinja",
        "pairs/operand.py.jinja",
        "transition/kernel.py.jinja",
    )

    def __init__(self, parameters: TransitionParameters) -> None:
        self._parameters, self._dim = parameters, packing.operand_width(parameters.dim)
        self.tile_type = GatedTile if parameters.gated else Tile

    def heuristic(self, target: Target, bucket: Bucket) -> Tile:
        if not packing.uses_tensor_cores(self._parameters):
            return self._tile(target, 32 if self._dim <= 128 else 16, 16, 4, 1)
        if self._parameters.compute_dtype == DType.FLOAT32:
            if is_hopper(target) and self._dim <= 128:
                return self._tile(target, 128, 32, 8, 2)
            return self._tile(target, 32, 16, 4, 1)  # Blackwell has no room for 64 split rows
        if is_hopper(target):
            return self._tile(target, 128, 64 if self._dim <= 128 else 16, 8, 3)
        return self._tile(target, 64, 32 if self._dim <= 128 else 16, 4, 2)

    def candidates(self, target: Target, bucket: Bucket) -> Iterator[Tile]:
        exact = self._parameters.compute_dtype == DType.FLOAT32
        shapes = ((32, 4), (64, 4), (128, 8)) if exact else ((64, 4), (128, 4), (128, 8), (256, 16))
        for (rows, warps), hidden, stages in product(shapes, (16, 32, 64), (2, 3, 4)):
            yield self._tile(target, rows, hidden, warps, stages - exact)

    def why_invalid(self, tile: Tile, target: Target) -> str | None:
        p = self._parameters
        step = (2 + p.gated) * tile.block_hidden * self._dim * p.compute_dtype.itemsize
        needed = max(tile.num_stages - 1, 1) * step
        return why_invalid(tile, target, p.compute_dtype, needed) or super().why_invalid(
            tile, target
        )

    def _tile(self, target: Target, rows: int, hidden: int, warps: int, stages: int) -> Tile:
        p = self._parameters
        if p.gated:
            return GatedTile(rows, hidden, warps, stages, has_tanh(target, p.compute_dtype))
        return Tile(rows, hidden, warps, stages)
