"""The tiles of triangle attention's three stages."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, TypeVar

from kgen.families.triangle_attention.parameters import (
    MOST_KEYS,
    NARROWEST_DOT,
    TriangleAttentionParameters,
)
from kgen.kit import fields
from kgen.kit.buckets import Bucket
from kgen.kit.dtypes import DType
from kgen.kit.family import Stage, maxnreg_field, num_warps_field
from kgen.kit.pairs import packing
from kgen.kit.pairs.tiles import (
    block_pairs_field,
    has_tanh,
    is_hopper,
    num_stages_field,
    programs_field,
    split_rows,
    tanh_field,
    why_invalid,
)
from kgen.kit.targets import Target

TileT = TypeVar("TileT")
_ROWS = ("pairs/locating.py.jinja", "pairs/rows.py.jinja", "pairs/operand.py.jinja")
_INTERMEDIATES = "triangle_attention/intermediates.py.jinja"
_RESIDENT_ELEMENTS = 128 * 128  # of one matrix that a program on Hopper keeps


def _block_hidden() -> Any:
    return fields.power_of_two("Channels of the heads in one dot.", NARROWEST_DOT, 128)


@dataclass(frozen=True)
class FrontTile:
    block_pairs: int = block_pairs_field()
    block_hidden: int = _block_hidden()
    programs: int = programs_field()
    num_warps: int = num_warps_field()
    num_stages: int = num_stages_field()
    resident: bool = fields.flag("Keep the weights from one tile to the next.")


@dataclass(frozen=True)
class CoreTile:
    block_queries: int = fields.power_of_two("Queries in a program.", 16, 256)
    block_keys: int = fields.power_of_two("Keys in one step.", 16, MOST_KEYS)
    group_lines: int = fields.power_of_two("Pair rows whose programs run together.", 1, 256)
    num_warps: int = num_warps_field()
    num_stages: int = num_stages_field()
    maxnreg: int = maxnreg_field()


@dataclass(frozen=True)
class BackTile:
    block_pairs: int = block_pairs_field()
    block_hidden: int = _block_hidden()
    programs: int = programs_field()
    num_warps: int = num_warps_field()
    num_stages: int = num_stages_field()
    tanh: bool = tanh_field()


class _AttentionStage(Stage[TileT]):
    buckets = (Bucket(None, (384, 1024)),)

    def __init__(self, parameters: TriangleAttentionParameters) -> None:
        p = self._parameters = parameters
        self._dim, self._hidden = packing.operand_width(p.dim), p.padded_hidden
        self._exact, self._itemsize = p.compute_dtype == DType.FLOAT32, p.compute_dtype.itemsize
        self._is_split = self._exact and p.split_products and self._dim <= 128

    def _least_shared_memory(self, tile: TileT) -> int:
        raise NotImplementedError

    def why_invalid(self, tile: TileT, target: Target) -> str | None:
        if getattr(tile, "block_hidden", 0) > self._hidden:
            return f"block_hidden is at most {self._hidden}"
        dtype, needed = self._parameters.compute_dtype, self._least_shared_memory(tile)
        return why_invalid(tile, target, dtype, needed) or super().why_invalid(tile, target)

    def _channels(self, elements: int) -> int:
        """As many as a block of weights with this many elements has."""
        return max(min(elements // self._dim, self._hidden, 128), NARROWEST_DOT)

    def _stages(self, wanted: int) -> int:
        """Unless its rows are whole vectors, x needs the room to pass through shared memory."""
        return wanted if self._parameters.dim % 8 == 0 else 1

    def _x_bytes(self, tile: FrontTile | BackTile) -> int:
        stage = tile.block_pairs * self._dim * self._parameters.dtype.itemsize
        return (tile.num_stages - 1) * stage


class Front(_AttentionStage[FrontTile]):
    name = "front"
    tile_type = FrontTile
    templates = (*_ROWS, _INTERMEDIATES, "triangle_attention/front.py.jinja")

    def heuristic(self, target: Target, bucket: Bucket) -> FrontTile:
        if self._is_split:
            return FrontTile(split_rows(target), self._channels(4096), 2, 4, 1, False)
        if self._exact:
            return FrontTile(16, NARROWEST_DOT, 4, 4, 1, False)
        if not is_hopper(target):
            return FrontTile(64, self._channels(4096), 2, 4, 1, False)
        pairs = 128 if self._dim * self._parameters.dtype.itemsize <= 256 else 64
        stages = self._stages(3 if self._dim * self._parameters.dtype.itemsize <= 512 else 2)
        return FrontTile(pairs, self._channels(_RESIDENT_ELEMENTS), 1, pairs // 16, stages, True)

    def candidates(self, target: Target, bucket: Bucket) -> Iterator[FrontTile]:
        widths = {self._channels(_RESIDENT_ELEMENTS // divisor) for divisor in (1, 2, 4)}
        shapes = ((32, 4), (64, 4)) if self._exact else ((64, 4), (128, 8))
        for (pairs, warps), block, stages in product(shapes, sorted(widths), (1, 2, 3, 4)):
            tile = FrontTile(pairs, block, 1, warps, stages, not self._exact)
            yield replace(tile, programs=_fitting(target, self._least_shared_memory(tile)))

    def _least_shared_memory(self, tile: FrontTile) -> int:
        rows = 3 * tile.block_hidden + NARROWEST_DOT if tile.resident else tile.block_hidden
        stored = tile.block_pairs * tile.block_hidden
        return (rows * self._dim + stored) * self._itemsize + self._x_bytes(tile)


class Core(_AttentionStage[CoreTile]):
    name = "core"
    tile_type = CoreTile
    templates = (
        _INTERMEDIATES,
        "triangle_attention/softmax.py.jinja",
        "triangle_attention/core.py.jinja",
    )

    def heuristic(self, target: Target, bucket: Bucket) -> CoreTile:
        if self._is_split and self._parameters.padded_head <= 64:
            return CoreTile(split_rows(target), 32, 16, 4, 2)
        if self._exact:
            return CoreTile(32, 32, 16, 4, 1)
        if is_hopper(target):
            # With narrow heads, four programs then share a multiprocessor.
            return CoreTile(64, 64, 16, 4, 3, 128 if self._parameters.padded_head <= 32 else 0)
        return CoreTile(64, 64 if self._parameters.padded_head <= 64 else 32, 16, 4, 2)

    def candidates(self, target: Target, bucket: Bucket) -> Iterator[CoreTile]:
        yield from (replace(self.heuristic(target, bucket), group_lines=n) for n in (1, 4, 64))
        shapes = ((32, 4), (64, 4)) if self._exact else ((64, 4), (128, 4), (128, 8))
        for (queries, warps), keys, stages in product(shapes, (32, 64, 128), (2, 3, 4)):
            logits = queries * keys // (32 * warps)  # in a thread
            for maxnreg in (0, 128 if logits <= 32 else 168):
                yield CoreTile(queries, keys, 16, warps, stages, maxnreg)

    def _least_shared_memory(self, tile: CoreTile) -> int:
        """With the float32 bias that `attend` may be given."""
        key = 2 * self._parameters.padded_head * self._itemsize + 4 * tile.block_queries
        return (tile.num_stages - 1) * tile.block_keys * key


class Back(_AttentionStage[BackTile]):
    name = "back"
    tile_type = BackTile
    templates = (
        *_ROWS,
        "pairs/gating.py.jinja",
        _INTERMEDIATES,
        "triangle_attention/back.py.jinja",
    )

    def heuristic(self, target: Target, bucket: Bucket) -> BackTile:
        tanh = has_tanh(target, self._parameters.compute_dtype)
        if self._is_split:
            return BackTile(split_rows(target), self._channels(4096), 2, 4, 1, tanh)
        if self._exact:
            return BackTile(16, NARROWEST_DOT, 4, 4, 1, tanh)
        if is_hopper(target) and self._channels(_RESIDENT_ELEMENTS) == self._hidden:
            return BackTile(
                64, self._hidden, 1, 4, self._stages(3 if self._dim <= 128 else 2), tanh
            )
        return BackTile(64, self._channels(4096), 2, 4, 1, tanh)

    def candidates(self, target: Target, bucket: Bucket) -> Iterator[BackTile]:
        tanh = has_tanh(target, self._parameters.compute_dtype)
        widths = {self._channels(_RESIDENT_ELEMENTS // divisor) for divisor in (1, 4)}
        shapes = ((32, 4), (64, 4)) if self._exact else ((64, 4), (128, 8))
        for (pairs, warps), block, stages in product(shapes, sorted(widths), (1, 2, 3, 4)):
            tile = BackTile(pairs, block, 1, warps, stages, tanh)
            yield replace(tile, programs=_fitting(target, self._least_shared_memory(tile)))

    def _least_shared_memory(self, tile: BackTile) -> int:
        weights = 2 * tile.block_hidden * self._dim
        mixed = (tile.num_stages - 1) * tile.block_pairs * tile.block_hidden
        return (weights + mixed) * self._itemsize + self._x_bytes(tile)


def _fitting(target: Target, shared_memory: int) -> int:
    """Programs on one multiprocessor, each of which has a kilobyte reserved."""
    return max(min(target.shared_memory // (shared_memory + 1024), 4), 1)
