"""The tiles of an expert's two projections: as GEMVs, and as GEMMs grouped by expert."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

from kgen.families.moe.parameters import MoeParameters
from kgen.kit import fields
from kgen.kit.buckets import Bucket
from kgen.kit.family import Stage, gluon_field, next_power_of_two, num_warps_field, pdl_field
from kgen.kit.targets import Target

LONGEST_STEP = 256
_MOST_STEPS = 64  # the GEMVs' loop is unrolled
_MOST_VECTORS = 2**14  # that a program holds in a step of it


@dataclass(frozen=True)
class GemvTile:
    block_n: int = fields.power_of_two("Columns of the output in a program.", 1, 512)
    block_k: int = fields.power_of_two("Columns of a weight in one step.", 8, 2**15)
    num_warps: int = num_warps_field()
    pdl: bool = pdl_field()


@dataclass(frozen=True)
class GroupedTile:
    block_m: int = fields.power_of_two("Tokens in a program.", 16, 256)
    tail_m: int = fields.power_of_two("Tokens in one that has no more than that left.", 16, 256)
    block_n: int = fields.power_of_two("Columns of the output in a program.", 16, 256)
    block_k: int = fields.power_of_two("Columns of a weight in one step.", 16, LONGEST_STEP)
    num_warps: int = num_warps_field()
    num_stages: int = fields.integer("Steps that are loaded at once.", 1, 8)
    pdl: bool = pdl_field()
    gluon: bool = gluon_field()


class _Projection:
    """`gate_up` or `down`."""

    def __init__(self, parameters: MoeParameters, projection: str) -> None:
        p, self._is_gated = parameters, projection == "gate_up"
        sizes = (p.intermediate_size, p.hidden_size)
        self._parameters, (self._n, self._k) = p, sizes if self._is_gated else sizes[::-1]
        self._rows = 1 + (self._is_gated and p.is_gated)  # of the weight, for one of the output


class GemvStage(_Projection, Stage[GemvTile]):
    tile_type = GemvTile
    templates = ("moe/gemv.py.jinja", "quantized/vectors.py.jinja")

    def __init__(self, parameters: MoeParameters, projection: str) -> None:
        super().__init__(parameters, projection)
        self.name, most, vector = f"few_{projection}", parameters.gemv_tokens, parameters.vector
        self.buckets = (Bucket(most, tuple(sorted({1, most}))),)
        # The rows of `down` of all of a token's experts count as one.
        self._vectors = -(-self._k // vector) * (1 if self._is_gated else parameters.top_k)

    def heuristic(self, target: Target, bucket: Bucket) -> GemvTile:
        """A thread takes one vector of each row in a step, and no step should be half empty."""
        vectors = min(256, next_power_of_two(self._vectors))
        while vectors > 32 and -self._vectors % vectors * 8 > self._vectors:
            vectors //= 2
        vectors = max(vectors, next_power_of_two(-(-self._vectors // _MOST_STEPS)))
        is_light = self._is_gated and self._parameters.scheme is not None
        rows = 8 if is_light or not target.pdl else 4
        return self._tile(target, vectors, min(rows, _MOST_VECTORS // vectors))

    def candidates(self, target: Target, bucket: Bucket) -> Iterator[GemvTile]:
        for vectors, rows in product((32, 64, 128, 256), (2, 4, 8)):
            if vectors <= next_power_of_two(self._vectors) and (
                self._vectors <= 8 * vectors or vectors == 256
            ):
                yield self._tile(target, vectors, rows)

    def why_invalid(self, tile: GemvTile, target: Target) -> str | None:
        if (vectors := tile.block_k // self._parameters.vector) * _MOST_STEPS < self._vectors:
            return f"block_k is too short for at most {_MOST_STEPS} steps"
        if self._rows * tile.block_n * vectors > _MOST_VECTORS:
            return "its weights need more registers than there are"
        return super().why_invalid(tile, target)

    def _tile(self, target: Target, vectors: int, rows: int) -> GemvTile:
        """With this many `rows` of the weight, or more if its vectors cannot fill a warp."""
        block_n = min(rows * max(32 // vectors, 1) // self._rows, next_power_of_two(self._n))
        warps = min(max(vectors // target.warp_size, 1), 8)
        return GemvTile(block_n, vectors * self._parameters.vector, warps, target.pdl)


class GroupedStage(_Projection, Stage[GroupedTile]):
    tile_type = GroupedTile

    def __init__(self, parameters: MoeParameters, projection: str) -> None:
        super().__init__(parameters, projection)
        self.name, tokens = projection, parameters.tokens_for
        gluon = ("moe/gluon.py.jinja", "quantized/gluon.py.jinja") if parameters.scheme else ()
        self.templates = ("moe/grouped.py.jinja", "moe/blocks.py.jinja", *gluon)
        # Each ends where the fuller experts would start to need a second tile.
        self._heights = {
            Bucket(tokens(8), (max(tokens(1), parameters.gemv_tokens + 1), tokens(8))): 16,
            Bucket(tokens(20), (tokens(16),)): 32,
            Bucket(tokens(48), (tokens(40),)): 64,
            Bucket(None, (tokens(256),)): 128,
        }
        self.buckets = tuple(self._heights)

    def heuristic(self, target: Target, bucket: Bucket) -> GroupedTile:
        block_m = self._heights[bucket]
        if self._parameters.dtype.itemsize == 4:
            tile = self._tile(target, min(block_m, 32), 64, 32, 4, 2)
        elif self._parameters.scheme:
            warps = 4 if block_m < 64 else 8
            tile = self._tile(target, block_m, 128, 128 if block_m < 128 else 64, warps, 3)
        elif block_m < 64:
            tile = self._tile(target, block_m, 64, 128, 4, 3)
        elif block_m == 128 and target.shared_memory > 200_000:
            tile = self._tile(target, block_m, 256, 64, 8, 4)
        else:
            tile = self._tile(target, block_m, 128, 64, 4, 3)
        while self.why_invalid(tile, target) and tile.block_k > 32:
            tile = replace(tile, block_k=tile.block_k // 2)
        with_gluon = replace(tile, gluon=True)
        return tile if bucket.limit or self.why_invalid(with_gluon, target) else with_gluon

    def candidates(self, target: Target, bucket: Bucket) -> Iterator[GroupedTile]:
        block_m = self._heights[bucket]
        shapes = [(64, 128, 4), (128, 64, 4), (128, 128, 4), (32, 256, 4), (32, 128, 4)]
        if block_m == 128:
            shapes = [(128, 64, 4), (128, 64, 8), (256, 64, 8)]
        if self._parameters.scheme:
            shapes = [(64, 128, 4), (64, 256, 4), (128, 128, 4), (128, 64, 8), (128, 128, 8)]
        for shape, stages in product(shapes, (3, 4)):
            yield self._tile(target, block_m, *shape, stages)

    def why_invalid(self, tile: GroupedTile, target: Target) -> str | None:
        p, rows = self._parameters, self._rows * tile.block_n
        is_aligned = p.hidden_size % 16 == p.intermediate_size % 16 == 0
        if tile.gluon and not (p.scheme and is_aligned and not p.act_order):
            return "gluon needs quantized weights without act_order, and sizes that 16 divides"
        if tile.block_k < p.vector:
            return f"block_k is at least {p.vector} for {p.weights}"
        column = max(tile.block_m, tile.tail_m) * p.dtype.itemsize
        column += rows * p.scheme.bits // 8 if p.scheme else rows * p.dtype.itemsize
        # Some GPUs pass unpacked weights through shared memory once more.
        needed = (tile.num_stages * column + 2 * rows * bool(p.scheme)) * tile.block_k
        if needed > target.shared_memory:
            return f"it needs {needed:,} B of shared memory, of {target.shared_memory:,}"
        if tile.block_m * rows > 2**15:
            return "its sums need more registers than there are"
        return super().why_invalid(tile, target)

    def _tile(
        self, target: Target, block_m: int, rows: int, block_k: int, warps: int, stages: int
    ) -> GroupedTile:
        """With this many `rows` of the weight, unless it is smaller."""
        block_n = min(rows // self._rows, max(next_power_of_two(self._n), 16))
        block_k = min(block_k, max(next_power_of_two(self._k), 32))
        tail_m = 32 if block_m > 64 else block_m
        return GroupedTile(block_m, tail_m, block_n, block_k, warps, stages, target.pdl)
