"""One way to cut up a matrix product, and what it asks of a GPU."""

from dataclasses import dataclass
from typing import Any

from kgen.families.gemm.parameters import Operands
from kgen.kit import fields
from kgen.kit.errors import KgenError, quote
from kgen.kit.family import num_warps_field, pdl_field

# A side is a power of two, or a main block and an extra one that both are.
WIDTHS = (16, 32, 48, 64, 80, 96, 128, 160, 192, 256, 320)
HEIGHTS = (16, 32, 48, 64, 80, 96, 128, 144, 160, 192, 256, 288, 320)
LEFT_SIDES = (64, 128, 256)  # what Hopper's tensor cores take as their left operand
LONGEST_STEP = 512
MOST_SUMS_PER_THREAD = 192  # of its 255 registers


def _side_field(help: str, sizes: tuple[int, ...]) -> Any:
    accepts = ", ".join(map(str, sizes))

    def parse(value: object) -> int:
        if fields.normalize(value) not in map(str, sizes):
            raise KgenError(f"needs one of {accepts}, got {quote(value)}")
        return int(str(value))

    return fields.Field(help, accepts, parse, fields.REQUIRED).declare()


@dataclass(frozen=True)
class Tile:
    block_m: int = _side_field("Rows of the output in a tile.", HEIGHTS)
    block_n: int = _side_field("Columns of the output in a tile.", WIDTHS)
    block_k: int = fields.power_of_two("Columns of A and B in one step.", 16, LONGEST_STEP)
    split_k: int = fields.integer("Most parts to cut K into, when tiles are too few.", 1, 16)
    num_warps: int = num_warps_field()
    num_stages: int = fields.integer("Steps that are loaded at once.", 1, 12)
    tma: bool = fields.flag("Load with TMA (sm_90 and later).")
    persistent: bool = fields.flag("Let a program take many tiles, and even out the waves.")
    pdl: bool = pdl_field()
    early_launch: bool = fields.flag(
        "Let the next kernel start at once, not as this one ends.", formerly="eager"
    )
    cublas: bool = fields.flag(
        "Torch's product takes the call, and this Triton tile those that it cannot.", quiet=True
    )

    @property
    def has_extra_rows(self) -> bool:
        return self.block_m.bit_count() > 1

    @property
    def has_extra_columns(self) -> bool:
        return self.block_n.bit_count() > 1

    @property
    def has_extra_block(self) -> bool:
        return self.has_extra_rows or self.has_extra_columns

    @property
    def swaps(self) -> bool:
        return swaps(self.block_m, self.block_n)

    def step_bytes(self, operands: Operands) -> int:
        rows = self.block_m + self.block_n * operands.products
        return rows * self.block_k * operands.itemsize

    def accumulators(self, operands: Operands) -> int:
        return self.block_m * self.block_n * operands.products

    def shared_memory(self, operands: Operands) -> int:
        """At most. A flattened loop stores through memory of its own, while the next tile loads."""
        may_flatten = self.persistent and not self.has_extra_block
        staging = min(4 * self.accumulators(operands), 32_768) if may_flatten else 0
        barriers = 256 if self.tma else 0
        return self.num_stages * self.step_bytes(operands) + staging + barriers


def swaps(block_m: int, block_n: int) -> bool:
    """Whether B goes on the left of the tensor cores. The kernel's `_swaps` says the same."""
    return block_n in LEFT_SIDES and (block_m not in LEFT_SIDES or block_m > block_n)
