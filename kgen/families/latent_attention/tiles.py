"""How a cache's tokens are spread over programs, and the rows over those of the projections."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

from kgen.families.latent_attention.parameters import LatentParameters
from kgen.kit import fields
from kgen.kit.buckets import Bucket
from kgen.kit.family import Stage, gluon_field, num_warps_field, pdl_field
from kgen.kit.targets import Target


@dataclass(frozen=True)
class Tile:
    block_t: int = fields.power_of_two("Tokens in one step.", 16, 32)
    programs: int = fields.integer("For each multiprocessor, if rows are cut to get them.", 1, 4)
    most_splits: int = fields.integer("That a row is cut into.", 1, 512)
    block_rank: int = fields.power_of_two("Columns of the queries that a program makes.", 16, 128)
    block_values: int = fields.power_of_two("Values of a head that a program makes.", 16, 64)
    block_rows: int = fields.power_of_two("Rows that share that program's weights.", 1, 64)
    block_splits: int = fields.power_of_two("Splits of each that it mixes at once.", 1, 64)
    num_warps: int = num_warps_field()
    num_stages: int = fields.integer("Steps that are loaded at once.", 1, 6)
    pdl: bool = pdl_field()
    gluon: bool = gluon_field()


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
        """Eight warps would hold more heads in registers, but are much slower than four."""
        p, index = self._parameters, self.buckets.index(bucket)
        rows, splits = ((1, 32), (4, 8), (16, 2))[index]
        if p.dtype.itemsize == 4:  # without tensor cores, all operands lie in registers
            return Tile(16, 1, 64, 16, 16, rows, 16 // rows, 8, 1, target.pdl)
        block_t, block_rank = 32 - p.page_size % 32, min(p.kv_rank, 64)
        tile = Tile(block_t, 1, 64, block_rank, 32, rows, splits, 4, 4, target.pdl)
        if p.block_heads == 32 and bucket == self.buckets[-1]:
            tile = replace(tile, block_t=16, programs=2, num_stages=3)
        while self.why_invalid(tile, target) and tile.num_stages > 1:
            tile = replace(tile, num_stages=tile.num_stages - 1)
        with_gluon = replace(tile, gluon=True)
        if bucket == self.buckets[-1]:  # so that the projections take one wave
            with_gluon = replace(with_gluon, block_rank=min(p.kv_rank, 128), block_values=64)
            with_gluon = replace(with_gluon, block_rows=64, block_splits=1)
        return tile if self.why_invalid(with_gluon, target) else with_gluon

    def candidates(self, target: Target, bucket: Bucket) -> Iterator[Tile]:
        usual = self.heuristic(target, bucket)
        if bucket == self.buckets[0]:
            for most, at_once in product((16, 32, 64, 128), (16, 32, 64)):
                if most // 2 <= at_once <= most:
                    yield replace(usual, most_splits=most, block_splits=at_once)
        elif self._parameters.dtype.itemsize == 2:
            shapes = ((4, 8), (8, 8)) if bucket == self.buckets[1] else ((32, 2), (64, 1))
            for (rows, splits), values in product(shapes, (32, 64)):
                yield replace(usual, block_values=values, block_rows=rows, block_splits=splits)
        plain = replace(usual, gluon=False)
        for programs, stages, warps in product((1, 2), (3, 4, 5), {4, usual.num_warps}):
            if programs == 1 or stages == 3:
                yield replace(plain, programs=programs, num_stages=stages, num_warps=warps)
        yield replace(plain, block_t=16, programs=2, num_stages=3, num_warps=4)

    def why_invalid(self, tile: Tile, target: Target) -> str | None:
        p = self._parameters
        if p.page_size % tile.block_t:
            return "block_t must divide page_size"
        is_wide = min(p.kv_rank, p.rope_dim) >= 64 and p.page_size % 64 == 0
        if tile.gluon and not (is_wide and p.dtype.itemsize == 2):
            return "gluon needs 16 bits, and a kv_rank, a rope_dim and a page_size that 64 divides"
        if tile.block_rank > p.kv_rank:
            return f"block_rank is at most kv_rank, {p.kv_rank}"
        if not 16 <= tile.block_rows * tile.block_splits <= 64:
            return "block_rows * block_splits must be from 16 to 64"
        # Without a pipeline, the queries pass through before the first block does.
        rows = tile.block_t * max(tile.num_stages - 1, 1) + p.block_heads * (tile.num_stages > 1)
        mixed = tile.block_values + tile.block_rows * tile.block_splits
        elements = max(rows * (p.kv_rank + p.rope_dim), mixed * p.kv_rank)
        if (needed := elements * p.dtype.itemsize) > target.shared_memory:
            return f"it needs {needed:,} B of shared memory, of {target.shared_memory:,}"
        return super().why_invalid(tile, target)
