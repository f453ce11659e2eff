"""Which design a spec gets, and how its packed weights are laid out."""

from dataclasses import dataclass
from functools import cached_property

from kgen.families.trimul.parameters import TriMulParameters
from kgen.kit.dtypes import DType
from kgen.kit.family import next_power_of_two
from kgen.kit.pairs import packing

WIDEST_RESIDENT = 128  # all four projections' weights then take 128 KiB of shared memory
WIDEST_BLOCK = 128  # of rows of a streamed matrix


@dataclass(frozen=True)
class Part:
    name: str
    start: int  # in elements of compute_dtype
    description: str


@dataclass(frozen=True)
class Layout:
    parameters: TriMulParameters

    @property
    def resident(self) -> bool:
        """Whether programs keep their weights in shared memory, or stream them through it."""
        p = self.parameters
        return max(p.dim, p.hidden_dim) <= WIDEST_RESIDENT and p.compute_dtype != DType.FLOAT32

    @property
    def suits_gluon(self) -> bool:
        """Those kernels have no padding, and a wider z would not fit into their registers."""
        p = self.parameters
        return p.dim in (128, 256, 384) and p.hidden_dim == 128 and p.compute_dtype.itemsize == 2

    @property
    def scaled(self) -> bool:
        """Whether a and b are scaled to keep their product within compute_dtype's range."""
        return self.parameters.compute_dtype == DType.FLOAT16

    @property
    def offset(self) -> float:
        p = self.parameters
        return packing.offset(p.dim if p.gates_hidden else p.narrowest)

    @property
    def padded_hidden(self) -> int:
        return next_power_of_two(self.parameters.hidden_dim)

    @property
    def padded_dim(self) -> int:
        dim = self.parameters.dim
        return packing.operand_width(dim) if self.resident else _round_up(dim, 64)

    @property
    def out_rows(self) -> int:
        return self.padded_dim if self.resident else _round_up(self.padded_dim, WIDEST_BLOCK)

    @property
    def gate_rows(self) -> int:
        rows = self.padded_hidden if self.parameters.gates_hidden else self.padded_dim
        return rows if self.resident else _round_up(rows, WIDEST_BLOCK)

    @cached_property
    def packed(self) -> tuple[list[Part], int]:
        """What follows the four projections, and the size of the whole."""
        p, hidden = self.parameters, self.padded_hidden
        wide = DType.FLOAT32.itemsize // p.compute_dtype.itemsize
        sizes = [
            ("GATE", self.gate_rows * self.padded_dim, "out_gate, [GATE_ROWS, PADDED_DIM]"),
            ("OUT", self.out_rows * hidden, "to_out, [OUT_ROWS, PADDED_HIDDEN]"),
        ]
        if self.scaled:
            sizes.append(("SCALES", hidden * wide, "what each channel of a * b was divided by"))
        if p.gates_hidden:
            sizes.append(("NORM_WEIGHT", hidden * wide, "half of to_out_norm.weight"))
            sizes.append(("NORM_BIAS", hidden * wide, "half of to_out_norm.bias"))
            if p.bias:
                sizes.append(("OUT_BIAS", self.out_rows * wide, "to_out.bias"))
        parts, end = [], 4 * hidden * self.padded_dim
        for name, size, description in sizes:
            parts.append(Part(name, end, description))
            end += size
        return parts, end


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
