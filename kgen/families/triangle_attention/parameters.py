"""What a triangle attention computes, and where its packed weights lie."""

from dataclasses import dataclass

from kgen.kit import fields
from kgen.kit.dtypes import DType
from kgen.kit.family import backward_field, next_power_of_two
from kgen.kit.pairs import packing
from kgen.kit.pairs.backward import check_backward

NARROWEST_DOT = 16
MOST_KEYS = 256  # in a block


@dataclass(frozen=True, kw_only=True)
class TriangleAttentionParameters:
    dim: int = fields.integer("Channels of x and y.", 2, 256, 128)
    heads: int = fields.integer("Attention heads.", 1, NARROWEST_DOT, 4)
    head_dim: int = fields.integer("Channels of a head.", 2, 128, 32)
    dtype: DType = fields.dtype("Of x and y.", DType.BFLOAT16)
    compute_dtype: DType = fields.dtype(
        "Of the intermediates, the dots and the core's tensors.", fields.same_as("dtype")
    )
    node: str = fields.choice(
        "starting attends along each row of x, and ending along each column.",
        "starting",
        "ending",
        affects_speed=False,
    )
    transpose_bias: bool = fields.flag(
        "Swap the bias's query and key, as OpenFold3's ending node does.", affects_speed=False
    )
    bias: bool = fields.flag("gate and to_out have a bias, as in OpenFold.", affects_speed=False)
    eps: float = fields.real("Of the norm.", 1e-12, 1, 1e-5, affects_speed=False)
    split_products: bool = packing.split_products_field()
    backward: bool = backward_field()

    def __post_init__(self) -> None:
        check_backward(self)

    @property
    def narrowest(self) -> int:
        return min(self.dim, self.heads * self.head_dim)

    @property
    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        hidden = self.heads * self.head_dim
        layers = {
            **dict.fromkeys(("to_q", "to_k", "to_v"), (hidden, self.dim)),
            "to_bias": (self.heads, self.dim),
            "gate": (hidden, self.dim),
            "to_out": (self.dim, hidden),
        }
        return packing.weight_shapes(self.dim, layers, biased=["gate", "to_out"] * self.bias)

    @property
    def padded_head(self) -> int:
        return max(next_power_of_two(self.head_dim), NARROWEST_DOT)

    @property
    def padded_hidden(self) -> int:
        return next_power_of_two(self.heads) * self.padded_head

    @property
    def packed(self) -> tuple[dict[str, tuple[int, str]], int]:
        """Where each part after the three projections starts, and the size of the whole."""
        width = packing.operand_width(self.dim)
        matrix = self.padded_hidden * width
        parts = {
            "GATE": (3 * matrix, "half of gate"),
            "OUT": (4 * matrix, "half of to_out, transposed"),
            "BIAS": (5 * matrix, "to_bias"),
        }
        end = 5 * matrix + NARROWEST_DOT * width
        if self.bias:
            parts["OUT_BIAS"] = (end, "to_out.bias, in float32")
        return parts, end + self.bias * packing.vector_size(self)
