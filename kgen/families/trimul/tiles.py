"""The tiles of TriMul's stages. A tile is some pairs of one pair row, so one serves every N."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, TypeVar

from kgen.families.trimul.layout import WIDEST_BLOCK, Layout
from kgen.kit import fields
from kgen.kit.buckets import Bucket
from kgen.kit.dtypes import DType
from kgen.kit.family import Stage, gluon_field, next_power_of_two, num_warps_field
from kgen.kit.pairs.tiles import (
    block_pairs_field,
    has_tanh,
    is_hopper,
    num_stages_field,
    programs_field,
    tanh_field,
    why_invalid,
)
from kgen.kit.targets import Target

TileT = TypeVar("TileT")
_WIDEST_MASK = 8  # bytes
_COMMON = (
    "pairs/locating.py.jinja",
    "pairs/rows.py.jinja",
    "pairs/gating.py.jinja",
    "trimul/common.py.jinja",
    "trimul/gluon_common.py.jinja",
)


def _block_hidden() -> Any:
    return fields.power_of_two("Channels of a or b in one dot.", 8, 128)


def _block_dim() -> Any:
    return fields.power_of_two("Channels of x or y in one dot.", 16, 128)


def _prefetch() -> Any:
    return fields.flag("Bring the next tile into the L2 cache.")


@dataclass(frozen=True)
class ResidentFrontTile:
    block_pairs: int = block_pairs_field()
    block_hidden: int = _block_hidden()
    steps: int = fields.power_of_two("Blocks of channels whose weights a program keeps.", 1, 32)
    programs: int = programs_field()
    num_warps: int = num_warps_field()
    num_stages: int = num_stages_field()
    tanh: bool = tanh_field()
    prefetch: bool = _prefetch()
    gluon: bool = gluon_field()


@dataclass(frozen=True)
class ResidentBackTile:
    block_pairs: int = block_pairs_field()
    block_dim: int = _block_dim()
    programs: int = programs_field()
    num_warps: int = num_warps_field()
    num_stages: int = num_stages_field()
    tanh: bool = tanh_field()
    prefetch: bool = _prefetch()
    gluon: bool = gluon_field()


@dataclass(frozen=True)
class StreamedFrontTile:
    block_pairs: int = block_pairs_field()
    block_hidden: int = _block_hidden()
    block_dim: int = _block_dim()
    norm_pairs: int = fields.power_of_two("Pairs that are normalized at once.", 2, 256)
    programs: int = programs_field()
    num_warps: int = num_warps_field()
    num_stages: int = num_stages_field()
    tanh: bool = tanh_field()
    gluon: bool = gluon_field()


@dataclass(frozen=True)
class StreamedBackTile:
    block_pairs: int = block_pairs_field()
    block_dim: int = _block_dim()
    num_warps: int = num_warps_field()
    num_stages: int = num_stages_field()
    tanh: bool = tanh_field()
    gluon: bool = gluon_field()


@dataclass(frozen=True)
class ProductTile:
    block_side: int = fields.power_of_two("Rows and columns of t in a program.", 16, 128)
    num_warps: int = num_warps_field()
    num_stages: int = num_stages_field()


class _TriMulStage(Stage[TileT]):
    buckets = (Bucket(None, (512,)),)

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._dim, self._hidden = layout.padded_dim, layout.padded_hidden
        self._itemsize = layout.parameters.compute_dtype.itemsize
        self._is_split = self._itemsize == 4 and layout.parameters.split_products

    def heuristic(self, target: Target, bucket: Bucket) -> TileT:
        tile: Any = self._plain(target)
        takes_gluon = self._layout.suits_gluon and is_hopper(target)
        return replace(tile, gluon=True) if takes_gluon else tile  # type: ignore[no-any-return]

    @abstractmethod
    def _plain(self, target: Target) -> TileT:
        """A good tile for the plain kernel."""

    def _has_tanh(self, target: Target) -> bool:
        return has_tanh(target, self._layout.parameters.compute_dtype)

    def _least_shared_memory(self, tile: TileT) -> int:
        """What its operands and stores take. The compiler may add to it."""
        return 0

    def why_invalid(self, tile: TileT, target: Target) -> str | None:
        if getattr(tile, "block_hidden", 0) > self._hidden:
            return f"block_hidden is at most {self._hidden}"
        if getattr(tile, "gluon", False) and not self._layout.suits_gluon:
            return "gluon needs dim = 128, 256 or 384, hidden_dim = 128 and a 16-bit compute_dtype"
        dtype, needed = self._layout.parameters.compute_dtype, self._least_shared_memory(tile)
        return why_invalid(tile, target, dtype, needed) or super().why_invalid(tile, target)


class ResidentFront(_TriMulStage[ResidentFrontTile]):
    name = "front"
    tile_type = ResidentFrontTile
    templates = (
        *_COMMON,
        "pairs/operand.py.jinja",
        "trimul/intermediates.py.jinja",
        "trimul/resident_front.py.jinja",
        "trimul/gluon_resident_front.py.jinja",
    )

    def _plain(self, target: Target) -> ResidentFrontTile:
        tanh = self._has_tanh(target)
        if not is_hopper(target):
            return ResidentFrontTile(64, min(32, self._hidden), 2, 2, 4, 1, tanh)
        block = min(32, self._hidden)
        is_wide = self._layout.parameters.dtype == DType.FLOAT32  # then x has no room to wait in
        steps, stages = 2 * self._hidden // block, 1 if is_wide else 3
        return ResidentFrontTile(128, block, steps, 1, 8, stages, tanh, prefetch=is_wide)

    def candidates(self, target: Target, bucket: Bucket) -> Iterator[ResidentFrontTile]:
        tanh = self._has_tanh(target)
        shapes = ((128, 1, 1), (128, 1, 3), (64, 1, 3), (64, 2, 1))
        for (pairs, slices, stages), block in product(shapes, (32, 64)):
            block = min(block, self._hidden)
            steps = 2 * self._hidden // (block * slices)
            prefetch = stages == 1 and target.is_nvidia
            tile = ResidentFrontTile(pairs, block, steps, 1, pairs // 16, stages, tanh, prefetch)
            fitting = target.shared_memory // (self._least_shared_memory(tile) + 1024)
            yield replace(tile, programs=max(min(fitting, 4), 1))

    def pinned(
        self, tile: ResidentFrontTile, pins: Mapping[str, Any], target: Target
    ) -> ResidentFrontTile:
        """More stages may need a smaller tile."""
        pinned = super().pinned(tile, pins, target)
        if self.why_invalid(pinned, target) is None:
            return pinned
        return super().pinned(replace(tile, block_pairs=64, num_warps=4), pins, target)

    def _least_shared_memory(self, tile: ResidentFrontTile) -> int:
        channels = min(tile.steps * tile.block_hidden, 2 * self._hidden)
        pair = self._dim * self._layout.parameters.dtype.itemsize + _WIDEST_MASK
        weights = 2 * channels * self._dim * self._itemsize
        return weights + tile.block_pairs * (tile.num_stages - 1) * pair


class ResidentBack(_TriMulStage[ResidentBackTile]):
    name = "back"
    tile_type = ResidentBackTile
    templates = (
        *_COMMON,
        "pairs/operand.py.jinja",
        "trimul/intermediates.py.jinja",
        "trimul/resident_back.py.jinja",
        "trimul/gluon_resident_back.py.jinja",
    )
    retired_fields = ("identity",)

    def _plain(self, target: Target) -> ResidentBackTile:
        tanh = self._has_tanh(target)
        if not is_hopper(target):
            return ResidentBackTile(64, min(64, self._dim), 2, 4, 1, tanh)
        return ResidentBackTile(64, self._dim, 2, 4, 1, tanh, prefetch=True)

    def candidates(self, target: Target, bucket: Bucket) -> Iterator[ResidentBackTile]:
        tanh = self._has_tanh(target)
        for pairs, programs, stages in ((64, 2, 1), (64, 3, 1), (128, 1, 1), (64, 2, 2)):
            prefetch = stages == 1 and target.is_nvidia
            yield ResidentBackTile(pairs, self._dim, programs, pairs // 16, stages, tanh, prefetch)

    def _least_shared_memory(self, tile: ResidentBackTile) -> int:
        p = self._layout.parameters
        gate_rows = self._hidden if p.gates_hidden else tile.block_dim
        weights = (gate_rows * self._dim + tile.block_dim * self._hidden) * self._itemsize
        pair = self._dim * p.dtype.itemsize + self._hidden * self._itemsize
        return weights + tile.block_pairs * (tile.num_stages - 1) * pair

    def why_invalid(self, tile: ResidentBackTile, target: Target) -> str | None:
        if tile.block_dim > self._dim:
            return f"block_dim is at most {self._dim}"
        return super().why_invalid(tile, target)


class StreamedFront(_TriMulStage[StreamedFrontTile]):
    name = "front"
    tile_type = StreamedFrontTile
    templates = (*_COMMON, "trimul/streamed_front.py.jinja", "trimul/gluon_streamed_front.py.jinja")

    def _plain(self, target: Target) -> StreamedFrontTile:
        tanh, block, rows = self._has_tanh(target), min(64, self._hidden), self._rows(8192)
        if self._is_split and is_hopper(target):
            return StreamedFrontTile(128, block, 32, rows, 1, 8, 3, tanh)
        if self._itemsize == 4:
            return StreamedFrontTile(64, min(32, block), 16, rows, 2, 4, 2, tanh)
        depth = 64 if is_hopper(target) else 32
        return StreamedFrontTile(128, block, depth, rows, 2, 4, 3, tanh)

    def candidates(self, target: Target, bucket: Bucket) -> Iterator[StreamedFrontTile]:
        usual = self._plain(target)
        yield replace(usual, norm_pairs=self._rows(4096))
        yield replace(usual, norm_pairs=self._rows(16_384))
        yield replace(usual, block_dim=max(usual.block_dim // 2, 16), num_stages=5)
        for stages in (3, 4):
            yield replace(
                usual,
                block_pairs=2 * usual.block_pairs,
                norm_pairs=self._rows(16_384),
                programs=1,
                num_warps=8,
                num_stages=stages,
            )

    def pinned(
        self, tile: StreamedFrontTile, pins: Mapping[str, Any], target: Target
    ) -> StreamedFrontTile:
        most = pins.get("block_pairs", tile.block_pairs)
        return super().pinned(replace(tile, norm_pairs=min(tile.norm_pairs, most)), pins, target)

    def _rows(self, elements: int) -> int:
        return min(elements // next_power_of_two(self._dim), 64)

    def _least_shared_memory(self, tile: StreamedFrontTile) -> int:
        rows = tile.block_pairs + 2 * tile.block_hidden
        return max(tile.num_stages - 1, 1) * rows * tile.block_dim * self._itemsize

    def why_invalid(self, tile: StreamedFrontTile, target: Target) -> str | None:
        if 2 * tile.block_hidden > WIDEST_BLOCK:
            return f"block_hidden is at most {WIDEST_BLOCK // 2}"
        if self._dim % tile.block_dim:
            return f"block_dim must divide {self._dim}"
        if tile.norm_pairs > tile.block_pairs:
            return "norm_pairs is at most block_pairs"
        return super().why_invalid(tile, target)


class StreamedBack(_TriMulStage[StreamedBackTile]):
    name = "back"
    tile_type = StreamedBackTile
    templates = (*_COMMON, "trimul/streamed_back.py.jinja", "trimul/gluon_streamed_back.py.jinja")

    def _plain(self, target: Target) -> StreamedBackTile:
        tanh = self._has_tanh(target)
        if self._is_split and self._hidden <= 128:
            return StreamedBackTile(64, 32, 4, 1, tanh)
        if self._itemsize == 4:
            return StreamedBackTile(16, 32, 8, 1, tanh)
        if not is_hopper(target):
            return StreamedBackTile(64 if self._hidden <= 128 else 32, 64, 4, 1, tanh)
        return StreamedBackTile(64, 128, 4, 1, tanh)

    def candidates(self, target: Target, bucket: Bucket) -> Iterator[StreamedBackTile]:
        usual = self._plain(target)
        for divisor, stages in product((1, 2), (1, 2)):
            yield replace(usual, block_dim=usual.block_dim // divisor, num_stages=stages)

    def _least_shared_memory(self, tile: StreamedBackTile) -> int:
        return tile.block_dim * self._hidden * self._itemsize


class Product(_TriMulStage[ProductTile]):
    """Only for float32. In 16 bits, cuBLAS does this stage."""

    name = "product"
    tile_type = ProductTile
    templates = ("trimul/product.py.jinja",)

    def _plain(self, target: Target) -> ProductTile:
        return ProductTile(64, 4, 3)

    def candidates(self, target: Target, bucket: Bucket) -> Iterator[ProductTile]:
        for (side, warps), stages in product(((64, 2), (64, 4), (128, 8)), (2, 3)):
            yield ProductTile(side, warps, stages)


def stages(layout: Layout) -> list[Stage[Any]]:
    if layout.resident:
        return [ResidentFront(layout), ResidentBack(layout)]
    exact = [Product(layout)] if layout.parameters.compute_dtype == DType.FLOAT32 else []
    return [StreamedFront(layout), *exact, StreamedBack(layout)]
