"""How a cache's tokens are spread over programs, and the rows over those of the projections."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

from kgen.families.latent_attention.parameters import LatentParameters
from kgen.kit import fields
from kgen.kit.buckets import Bucket
from kgen.kit.family import Stage, num_warps_field, pdl_field
from kgen.kit.targets import Target


@dataclass(frozen=True)
class Tile:
    block_t: int = fields.power_of_two("Tokens in one step.", 16, 128)
    programs: int = fields.integer("For each multiprocessor, if rows are cut to get them.", 1, 4)
    ahead: int = fields.integer("Steps by which L2 is filled before the loads; 0 for none.", 0, 4)
    block_rows: int = fields.power_of_two("Rows that share a program's values' weights.", 1, 16)
    block_splits: int = fields.power_of_two("Splits of each that it mixes at once.", 1, 64)
    num_warps: int = num_warps_field()
    num_stages: int = fields.integer("Steps that are loaded at once.", 1, 6)
    pdl: bool = pdl_field()


class LatentStage(Stage[Tile]):
    """A size is a batch and a context. Only the batch is known when a graph is captured."""

    name = "attention"
    tile_type = Tile
    axes = ("batch", "context")
    buckets = (
        Bucket((4, None), ((1, 1024), (1, 8192))),
        Bucket((32, None), ((16, 2048),)),
        Bucket((None, None), ((64, 4096),)),
    )

    def __init__(self, parameters: LatentParameters) -> None:
        self._parameters = parameters

    def heuristic(self, target: Target, bucket: Bucket) -> Tile:
        """Hopper's products take 64 tokens, and only two such blocks fit in shared memory."""
        p, index = self._parameters, self.buckets.index(bucket)
        rows, splits = ((1, 16), (4, 8), (16, 2))[index]
        if p.dtype.itemsize == 4:  # without tensor cores, all operands lie in registers
            return Tile(16, 1, 0, rows, 16 // rows, 8, 1, target.pdl)
        tile = Tile(64 if target.tma else 32, 1, 2 * target.pdl, rows, splits, 4, 2, target.pdl)
        while self.why_invalid(tile, target) and tile.block_t > 16:
            tile = replace(tile, block_t=tile.block_t // 2)
        return replace(tile, num_stages=1) if self.why_invalid(tile, target) else tile

    def candidates(self, target: Target, bucket: Bucket) -> Iterator[Tile]:
        usual = self.heuristic(target, bucket)
        yield from (replace(usual, ahead=ahead) for ahead in (0, 1, 3))
        yield replace(usual, num_warps=8)
        for block_t, (programs, stages) in product((16, 32), ((1, 4), (2, 3), (2, 2))):
            yield replace(usual, block_t=block_t, programs=programs, ahead=0, num_stages=stages)

    def why_invalid(self, tile: Tile, target: Target) -> str | None:
        p = self._parameters
        if p.page_size % tile.block_t:
            return "block_t must divide page_size"
        if not 16 <= tile.block_rows * tile.block_splits <= 64:
            return "block_rows * block_splits must be from 16 to 64"
        if tile.ahead and not target.pdl:
            return "ahead needs sm_90 or later"
        # Without a pipeline, the queries pass through before the first block does.
        rows = tile.block_t * tile.num_stages + p.block_heads * (tile.num_stages > 1)
        if (needed := rows * (p.kv_rank + p.rope_dim) * p.dtype.itemsize) > target.shared_memory:
            return f"it needs {needed:,} B of shared memory, of {target.shared_memory:,}"
        return super().why_invalid(tile, target)
