"""How a norm's rows are spread over programs.

The tile sets the order of summation, and a row's bits must not depend on the batch around it. So
there is one bucket: a single tile serves every batch size.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from kgen import fields
from kgen.families.norm.parameters import NormParameters
from kgen.family import Bucket, Stage, next_power_of_two, num_warps_field, pdl_field
from kgen.targets import Target

WIDEST_IN_REGISTERS = 16_384
BATCHES = (1, 64, 1024, 16_384)
_WARPS = (1, 2, 4, 8, 16, 32)


@dataclass(frozen=True)
class RegisterTile:
    block_rows: int = fields.power_of_two("Rows in a program.", 1, 1024)
    num_warps: int = num_warps_field()
    pdl: bool = pdl_field()


@dataclass(frozen=True)
class LoopedTile:
    block_hidden: int = fields.power_of_two("Columns in one turn of a loop.", 1024, 16_384)
    num_warps: int = num_warps_field()
    pdl: bool = pdl_field()


class RegisterStage(Stage[RegisterTile]):
    """Each row is read once and stays in registers. Narrow rows share a program."""

    name = "norm"
    tile_type = RegisterTile
    buckets = (Bucket(None, BATCHES),)

    def __init__(self, parameters: NormParameters) -> None:
        self._width = next_power_of_two(parameters.hidden_size)

    def heuristic(self, target: Target, bucket: Bucket) -> RegisterTile:
        block_rows = max(1, 1024 // self._width)
        num_warps = min(max(block_rows * self._width // 512, 4), target.max_warps)
        return RegisterTile(block_rows, num_warps, target.pdl)

    def candidates(self, target: Target, bucket: Bucket) -> Iterator[RegisterTile]:
        for block_rows, num_warps in product((2**power for power in range(11)), _WARPS):
            elements = block_rows * self._width
            per_thread = elements / (num_warps * target.warp_size)
            if 4 <= per_thread <= 64 and 256 <= elements <= max(self._width, 4096):
                yield RegisterTile(block_rows, num_warps, target.pdl)

    def misfit(self, tile: RegisterTile, target: Target) -> str | None:
        if tile.block_rows * self._width > 4 * WIDEST_IN_REGISTERS:
            return f"{tile.block_rows} rows of this width need more registers than there are"
        return super().misfit(tile, target)


class LoopedStage(Stage[LoopedTile]):
    """One program loops over a row that is too wide for its registers."""

    name = "norm"
    tile_type = LoopedTile
    buckets = (Bucket(None, BATCHES[:-1]),)

    def heuristic(self, target: Target, bucket: Bucket) -> LoopedTile:
        return LoopedTile(8192, target.max_warps, target.pdl)

    def candidates(self, target: Target, bucket: Bucket) -> Iterator[LoopedTile]:
        for block_hidden, num_warps in product((4096, 8192, 16_384), (8, 16, 32)):
            yield LoopedTile(block_hidden, num_warps, target.pdl)
