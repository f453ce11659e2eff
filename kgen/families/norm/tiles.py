"""How a norm's rows are spread over programs.

The tile sets the order of summation, and a row's bits must not depend on the batch around it. So
there is one bucket: a single tile serves every batch size.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from kgen.families.norm.parameters import NormParameters
from kgen.kit import fields
from kgen.kit.buckets import Bucket
from kgen.kit.family import Stage, next_power_of_two, num_warps_field, pdl_field
from kgen.kit.targets import Target

WIDEST_IN_REGISTERS = 16_384
BATCHES = (1, 64, 1024, 16_384)
_WARPS = (1, 2, 4, 8, 16, 32)


def chunks(hidden_size: int) -> int:
    """How many equal powers of two a row is cut into: 384 is three of 128, and needs no padding.

    Padding costs a wide row nothing that can be measured, so those stay whole.
    """
    odd_factor = hidden_size // (hidden_size & -hidden_size)
    return odd_factor if odd_factor in (3, 5) and 64 < hidden_size < 1024 else 1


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
        self._chunks = chunks(parameters.hidden_size)
        self._width = next_power_of_two(parameters.hidden_size // self._chunks)  # of one block

    def heuristic(self, target: Target, bucket: Bucket) -> RegisterTile:
        # A GPU starts about one program a nanosecond, so narrow rows must share them. Wide rows
        # want a small program, so that several fit on a multiprocessor and cover for each other.
        block_rows = min(max(2048 // next_power_of_two(self._width * self._chunks), 1), 1024)
        elements = block_rows * self._width
        num_warps = 16 if elements > 8192 else 8 if elements >= 2048 else max(elements // 256, 1)
        return RegisterTile(block_rows, num_warps, target.pdl)

    def candidates(self, target: Target, bucket: Bucket) -> Iterator[RegisterTile]:
        for block_rows, num_warps in product((2**power for power in range(11)), _WARPS):
            elements = block_rows * self._width
            per_thread = elements / (num_warps * target.warp_size)
            if 4 <= per_thread <= 64 and 256 <= elements <= max(self._width, 2048):
                yield RegisterTile(block_rows, num_warps, target.pdl)

    def why_invalid(self, tile: RegisterTile, target: Target) -> str | None:
        if tile.block_rows * self._width > 4 * WIDEST_IN_REGISTERS:
            return f"{tile.block_rows} rows of this width need more registers than there are"
        return super().why_invalid(tile, target)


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
