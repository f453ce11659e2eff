"""How the two products of an adapter are cut up."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

from kgen.families.lora.parameters import LoraParameters
from kgen.kit import fields
from kgen.kit.buckets import Bucket
from kgen.kit.family import Stage, next_power_of_two, num_warps_field, pdl_field
from kgen.kit.targets import Target


@dataclass(frozen=True)
class Tile:
    block_m: int = fields.power_of_two("Rows in a program.", 16, 128)
    block_k: int = fields.power_of_two("Columns of x and A in one step.", 16, 1024)
    split_k: int = fields.integer("Programs that share K.", 1, 32)
    block_n: int = fields.power_of_two("Columns of a result in a program.", 16, 512)
    num_warps: int = num_warps_field()
    num_stages: int = fields.integer("Steps that are loaded at once.", 1, 4)
    pdl: bool = pdl_field()


class LoraStage(Stage[Tile]):
    """Few rows need K split to fill the GPU, and each program of B then sums the splits again."""

    name = "lora"
    tile_type = Tile
    buckets = (Bucket(16, (1, 16)), Bucket(64, (64,)), Bucket(512, (256,)), Bucket(None, (4096,)))

    def __init__(self, parameters: LoraParameters) -> None:
        self._parameters = parameters

    def heuristic(self, target: Target, bucket: Bucket) -> Tile:
        p = self._parameters
        columns = max(8192 // p.padded_rank, 16)  # of A or rows of B that a program holds
        block_k, block_n = min(columns, max(next_power_of_two(p.k), 16)), min(columns, 128)
        if p.dtype.itemsize == 4:  # without tensor cores, all operands lie in registers
            block_k, block_n = min(block_k, 32), min(block_n, 64)
        splits = min(-(-p.k // block_k), max(512 // p.padded_rank, 1)) if bucket.limit else 1
        if p.dtype.itemsize == 4 or bucket.limit == 16 or (bucket.limit == 64 and splits <= 8):
            return Tile(16, block_k, splits, block_n, 4, 1, target.pdl)
        rows = 64 if bucket.limit == 512 and p.padded_rank <= 32 else 32
        tile = Tile(rows, max(block_k // 2, 16), min(splits, 8), block_n, rows // 8, 3, target.pdl)
        while self.why_invalid(tile, target) and tile.block_k > 16:
            tile = replace(tile, block_k=tile.block_k // 2)
        return tile

    def candidates(self, target: Target, bucket: Bucket) -> Iterator[Tile]:
        usual = self.heuristic(target, bucket)
        for block_k, block_n, warps in product((128, 256, 512, 1024), (64, 128, 256), (4, 8)):
            splits = -(-self._parameters.k // block_k) if bucket.limit else 1
            if splits <= 32:
                yield replace(
                    usual, block_k=block_k, split_k=splits, block_n=block_n, num_warps=warps
                )

    def why_invalid(self, tile: Tile, target: Target) -> str | None:
        p = self._parameters
        column = tile.block_m * p.dtype.itemsize + p.padded_rank * p.weight_dtype.itemsize
        if (needed := column * tile.block_k * tile.num_stages) > target.shared_memory:
            return f"it needs {needed:,} B of shared memory, of {target.shared_memory:,}"
        return super().why_invalid(tile, target)
