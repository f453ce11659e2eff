"""How a cache's tokens are spread over programs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

from kgen.families.decode_attention.parameters import AttentionParameters
from kgen.kit import fields
from kgen.kit.buckets import Bucket
from kgen.kit.family import Stage, maxnreg_field, next_power_of_two, num_warps_field, pdl_field
from kgen.kit.targets import Target


@dataclass(frozen=True)
class Tile:
    block_t: int = fields.power_of_two("Tokens in one step.", 16, 256)
    programs: int = fields.integer("For each multiprocessor, if rows are cut to get them.", 1, 16)
    num_warps: int = num_warps_field()
    num_stages: int = fields.integer("Steps that are loaded at once.", 1, 8)
    pdl: bool = pdl_field()


@dataclass(frozen=True)
class TableTile(Tile):
    maxnreg: int = maxnreg_field()


class AttentionStage(Stage[Tile]):
    """The first bucket is bound by a program's latency, and the others by the memory."""

    name = "attention"
    tile_type = Tile
    axes = ("batch", "context")
    buckets: Sequence[Bucket] = (
        Bucket((4, 4096), ((1, 512), (2, 2048))),
        Bucket((None, 4096), ((16, 512), (64, 2048))),
        Bucket((None, None), ((1, 32_768),)),
    )

    def __init__(self, parameters: AttentionParameters) -> None:
        self._parameters = parameters
        self._row_bytes = parameters.variables["padded_dim"] * parameters.dtype.itemsize
        self._warps = 8 if parameters.head_dim > 256 else 4  # or its sums would spill

    def heuristic(self, target: Target, bucket: Bucket) -> Tile:
        is_short = bucket == self.buckets[0]
        block_t = min(max(16_384 // self._row_bytes, 16), 64 if is_short else 128)
        stages = self._stages(2 if is_short else 3)
        return self._fitted(Tile(block_t, 1, self._warps, stages, target.pdl), target)

    def _fitted(self, tile: Tile, target: Target) -> Tile:
        while self.why_invalid(tile, target) and (tile.block_t > 16 or tile.num_stages > 1):
            stages = tile.num_stages if tile.block_t > 16 else 1
            tile = replace(tile, block_t=max(tile.block_t // 2, 16), num_stages=stages)
        return tile

    def candidates(self, target: Target, bucket: Bucket) -> Iterator[Tile]:
        for block_bytes, programs, stages in product((8192, 16_384, 32_768), (1, 2, 4), (2, 3)):
            if 16 <= (block_t := block_bytes // self._row_bytes) <= 256:
                yield Tile(block_t, programs, self._warps, self._stages(stages), target.pdl)

    def why_invalid(self, tile: Tile, target: Target) -> str | None:
        queries = max(next_power_of_two(self._parameters.group), 16)
        blocks = (tile.num_stages + 1) // 2 if self._parameters.paged else tile.num_stages
        rows = 2 * tile.block_t * blocks + min(queries, 64)
        if (needed := rows * self._row_bytes) > target.shared_memory:
            return f"it needs {needed:,} B of shared memory, of {target.shared_memory:,}"
        return super().why_invalid(tile, target)

    def _stages(self, blocks: int) -> int:
        """To have this many blocks loaded at once. A page's number takes as many stages again."""
        return 2 * blocks - 1 if self._parameters.paged else blocks


class TableStage(AttentionStage):
    """A table's width says little about its rows, so only their number counts."""

    tile_type = TableTile
    buckets = (
        Bucket((4, None), ((1, 1024), (4, 1024))),
        Bucket((32, None), ((16, 1024), (32, 1024))),
        Bucket((None, None), ((64, 1040), (192, 768))),
    )

    def heuristic(self, target: Target, bucket: Bucket) -> Tile:
        """Many rows do best with four small programs on a multiprocessor, which hide each other."""
        p, index = self._parameters, self.buckets.index(bucket)
        is_small = self._row_bytes <= 256 and p.group <= 16 and p.dtype.itemsize == 2
        block_t = min(128 if index == 1 else 64, max(32_768 // self._row_bytes, 16))
        programs, most = 3 if index == 0 and is_small else 1, 128 * (is_small and target.tma)
        tile = TableTile(block_t, programs, self._warps, 3, target.pdl, 0)
        if p.drafts:  # each token has programs of its own
            block_t = min(max(16_384 // self._row_bytes, 16), 64)
            programs, stages = (3, 2) if is_small else (2, 3)
            tile = replace(tile, block_t=block_t, programs=programs, num_stages=stages)
        elif index == 0:  # shared memory that it takes from L1 stays lost to the GEMVs that follow
            block_t = min(block_t, max(16_384 // self._row_bytes, 16))
            tile = replace(tile, block_t=block_t, programs=max(programs, 2))
        elif index == 2:
            block_t = min(block_t, 32) if self._row_bytes >= 256 else block_t
            tile = replace(tile, block_t=block_t, programs=2, maxnreg=most)
        return self._fitted(tile, target)

    def candidates(self, target: Target, bucket: Bucket) -> Iterator[Tile]:
        usual = self.heuristic(target, bucket)
        counts = (usual.programs,) if bucket == self.buckets[-1] else (1, 3)
        for block_t, programs, stages in product((32, 64, 128), counts, (2, 3)):
            yield replace(usual, block_t=block_t, programs=programs, num_stages=stages)

    def why_invalid(self, tile: Tile, target: Target) -> str | None:
        if self._parameters.page_size % tile.block_t:
            return "block_t must divide page_size"
        return super().why_invalid(tile, target)
