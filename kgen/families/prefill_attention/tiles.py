"""How many queries a program takes, and how many keys in a step."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

from kgen.families.prefill_attention.parameters import PrefillParameters
from kgen.kit import fields
from kgen.kit.buckets import Bucket
from kgen.kit.family import Stage, gluon_field, num_warps_field
from kgen.kit.targets import Target


@dataclass(frozen=True)
class Tile:
    block_m: int = fields.power_of_two("Queries in a program: a token has one a head.", 16, 256)
    block_t: int = fields.power_of_two("Keys in one step.", 16, 256)
    num_warps: int = num_warps_field()
    num_stages: int = fields.integer("Depth of the pipeline of loads.", 1, 6)
    gluon: bool = gluon_field()


@dataclass(frozen=True)
class GluonDesign:
    warp_groups: int  # that attend
    registers: int  # in a thread of those
    stages: int
    programs: int = 1  # on a multiprocessor

    @property
    def maxnreg(self) -> int:
        """The loading warp takes the registers of a whole warp group."""
        return 512 // (self.programs * (self.warp_groups + 1)) // 8 * 8


# By head_dim. Narrow heads have more softmax for each product, so more warp groups must overlap.
GLUON_DESIGNS = {
    64: GluonDesign(2, 104, 3, programs=2),
    128: GluonDesign(3, 160, 3),
    256: GluonDesign(2, 240, 2),
}


class PrefillStage(Stage[Tile]):
    """A size is the sequences, and the tokens of each."""

    name = "attention"
    tile_type = Tile
    buckets = (Bucket(None, ((16, 512), (2, 4096))),)

    def __init__(self, parameters: PrefillParameters) -> None:
        self._parameters = parameters

    def heuristic(self, target: Target, bucket: Bucket) -> Tile:
        tile = self._plain(target)
        with_gluon = replace(tile, gluon=True)
        return tile if self.why_invalid(with_gluon, target) else with_gluon

    def _plain(self, target: Target) -> Tile:
        p = self._parameters
        tile = Tile(64, min(p.page_size, 64 if p.padded_dim <= 128 else 32), 4, 3)
        if target.architecture == "sm_90":  # a page's number takes half of the stages
            wide = Tile(128, min(p.page_size, 64), 8, 3)
            tile = wide if p.padded_dim > 128 else replace(tile, num_stages=5)
        if p.padded_dim > p.value_block:
            tile = Tile(16, 16, 4, 3)
            tile = Tile(128, min(p.page_size, 32), 8, 3) if target.tma else tile
        if p.dtype.itemsize == 4:  # without tensor cores, the operands lie in registers
            tile = Tile(32 if p.padded_dim <= 64 else 16, 16, 4, 1)
        while self.why_invalid(tile, target) and tile.num_stages > 1:
            tile = replace(tile, num_stages=tile.num_stages - 1)
        return tile

    def candidates(self, target: Target, bucket: Bucket) -> Iterator[Tile]:
        for block_m, block_t, stages in product((64, 128), (32, 64, 128), (3, 5)):
            yield Tile(block_m, block_t, block_m // 16, stages)

    def why_invalid(self, tile: Tile, target: Target) -> str | None:
        p = self._parameters
        if tile.block_t > p.page_size:
            return f"block_t is at most page_size, {p.page_size}"
        is_usual = p.head_dim in GLUON_DESIGNS and p.page_size >= 64 and p.dtype.itemsize == 2
        if tile.gluon and not is_usual:
            return "gluon needs 16 bits, a head_dim of 64, 128 or 256, and pages of 64 or more"
        keys = tile.block_t * (tile.num_stages // 2 + 1)
        elements = (keys + tile.block_m) * p.padded_dim + keys * p.value_block
        if (needed := elements * p.dtype.itemsize) > target.shared_memory:
            return f"it needs {needed:,} B of shared memory, of {target.shared_memory:,}"
        return super().why_invalid(tile, target)
