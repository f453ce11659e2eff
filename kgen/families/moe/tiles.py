"""The tiles of an expert's two projections: for a few tokens, and for tokens grouped by expert."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

from kgen.families.moe.parameters import MoeParameters
from kgen.kit import fields
from kgen.kit.buckets import Bucket
from kgen.kit.family import Stage, next_power_of_two, num_warps_field, pdl_field
from kgen.kit.targets import Target

LONGEST_STEP = 256
_MOST_STEPS = 64  # the loop for a few tokens is unrolled
_MOST_RUNS = 2**14  # that a program holds in a step of it


@dataclass(frozen=True)
class FewTile:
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


class _Projection:
    """`gate_up` or `down`."""

    def __init__(self, parameters: MoeParameters, projection: str) -> None:
        p, self._is_gated = parameters, projection == "gate_up"
        sizes = (p.intermediate_size, p.hidden_size)
        self._parameters, (self._n, self._k) = p, sizes if self._is_gated else sizes[::-1]
        self._rows = 2 if self._is_gated else 1  # of the weight, for a column of the output


class FewStage(_Projection, Stage[FewTile]):
    tile_type = FewTile
    templates = ("moe/few.py.jinja", "moe/runs.py.jinja")

    def __init__(self, parameters: MoeParameters, projection: str) -> None:
        super().__init__(parameters, projection)
        self.name, most, run = f"few_{projection}", parameters.few_tokens, parameters.run
        self.buckets = (Bucket(most, tuple(sorted({1, most}))),)
        # The rows of `down` of all of a token's experts count as one.
        self._runs = -(-self._k // run) * (1 if self._is_gated else parameters.top_k)

    def heuristic(self, target: Target, bucket: Bucket) -> FewTile:
        """A thread takes one run of each row in a step, and no step should be half empty."""
        runs = min(256, next_power_of_two(self._runs))
        while runs > 32 and -self._runs % runs * 8 > self._runs:
            runs //= 2
        runs = max(runs, next_power_of_two(-(-self._runs // _MOST_STEPS)))
        is_light = self._is_gated and self._parameters.packing is not None
        rows = 8 if is_light or not target.pdl else 4
        return self._tile(target, runs, min(rows, _MOST_RUNS // runs))

    def candidates(self, target: Target, bucket: Bucket) -> Iterator[FewTile]:
        for runs, rows in product((32, 64, 128, 256), (2, 4, 8)):
            if runs <= next_power_of_two(self._runs) and (self._runs <= 8 * runs or runs == 256):
                yield self._tile(target, runs, rows)

    def misfit(self, tile: FewTile, target: Target) -> str | None:
        if (runs := tile.block_k // self._parameters.run) * _MOST_STEPS < self._runs:
            return f"block_k is too short for at most {_MOST_STEPS} steps"
        if self._rows * tile.block_n * runs > _MOST_RUNS:
            return "its weights need more registers than there are"
        return super().misfit(tile, target)

    def _tile(self, target: Target, runs: int, rows: int) -> FewTile:
        """With this many `rows` of the weight, or more if its runs cannot fill a warp."""
        block_n = min(rows * max(32 // runs, 1) // self._rows, next_power_of_two(self._n))
        warps = min(max(runs // target.warp_size, 1), 8)
        return FewTile(block_n, runs * self._parameters.run, warps, target.pdl)


class GroupedStage(_Projection, Stage[GroupedTile]):
    tile_type = GroupedTile
    templates = ("moe/grouped.py.jinja", "moe/blocks.py.jinja")

    def __init__(self, parameters: MoeParameters, projection: str) -> None:
        super().__init__(parameters, projection)
        self.name, tokens = projection, parameters.tokens_for
        # Each ends where the fuller experts would start to need a second tile.
        self._heights = {
            Bucket(tokens(8), (max(tokens(1), parameters.few_tokens + 1), tokens(8))): 16,
            Bucket(tokens(20), (tokens(16),)): 32,
            Bucket(tokens(48), (tokens(40),)): 64,
            Bucket(None, (tokens(256),)): 128,
        }
        self.buckets = tuple(self._heights)

    def heuristic(self, target: Target, bucket: Bucket) -> GroupedTile:
        block_m = self._heights[bucket]
        if self._parameters.dtype.itemsize == 4:
            tile = self._tile(target, min(block_m, 32), 64, 32, 4, 2)
        elif self._parameters.packing:
            warps = 4 if block_m < 64 else 8
            tile = self._tile(target, block_m, 128, 128 if block_m < 128 else 64, warps, 3)
        elif block_m < 64:
            tile = self._tile(target, block_m, 64, 128, 4, 3)
        elif block_m == 128 and target.shared_memory > 200_000:
            tile = self._tile(target, block_m, 256, 64, 8, 4)
        else:
            tile = self._tile(target, block_m, 128, 64, 4, 3)
        while self.misfit(tile, target) and tile.block_k > 32:
            tile = replace(tile, block_k=tile.block_k // 2)
        return tile

    def candidates(self, target: Target, bucket: Bucket) -> Iterator[GroupedTile]:
        block_m = self._heights[bucket]
        shapes = [(64, 128, 4), (128, 64, 4), (128, 128, 4), (32, 256, 4), (32, 128, 4)]
        if block_m == 128:
            shapes = [(128, 64, 4), (128, 64, 8), (256, 64, 8)]
        if self._parameters.packing:
            shapes = [(64, 128, 4), (64, 256, 4), (128, 128, 4), (128, 64, 8), (128, 128, 8)]
        for shape, stages in product(shapes, (3, 4)):
            yield self._tile(target, block_m, *shape, stages)

    def misfit(self, tile: GroupedTile, target: Target) -> str | None:
        p, rows = self._parameters, self._rows * tile.block_n
        if tile.block_k < p.run:
            return f"block_k is at least {p.run} for {p.weights}"
        column = max(tile.block_m, tile.tail_m) * p.dtype.itemsize
        column += rows * p.packing.bits // 8 if p.packing else rows * p.dtype.itemsize
        # Some GPUs pass unpacked weights through shared memory once more.
        needed = (tile.num_stages * column + 2 * rows * bool(p.packing)) * tile.block_k
        if needed > target.shared_memory:
            return f"it needs {needed:,} B of shared memory, of {target.shared_memory:,}"
        if tile.block_m * rows > 2**15:
            return "its sums need more registers than there are"
        return super().misfit(tile, target)

    def _tile(
        self, target: Target, block_m: int, rows: int, block_k: int, warps: int, stages: int
    ) -> GroupedTile:
        """With this many `rows` of the weight, unless it is smaller."""
        block_n = min(rows // self._rows, max(next_power_of_two(self._n), 16))
        block_k = min(block_k, max(next_power_of_two(self._k), 32))
        tail_m = 32 if block_m > 64 else block_m
        return GroupedTile(block_m, tail_m, block_n, block_k, warps, stages, target.pdl)
