"""What a transition computes, and where its packed weights lie."""

from dataclasses import dataclass

from kgen.kit import fields
from kgen.kit.dtypes import DType
from kgen.kit.family import backward_field
from kgen.kit.pairs import packing
from kgen.kit.pairs.backward import check_backward, gradients
from kgen.kit.signature import Prepared, Scalar, Signature, Tensor

WIDEST_BLOCK = 64  # of hidden channels


@dataclass(frozen=True, kw_only=True)
class TransitionParameters:
    # A program keeps whole rows of z and of y in registers.
    dim: int = fields.integer("Channels of x and y.", 2, 256, 128)
    hidden_dim: int = fields.integer(
        "Channels of the activations.", 1, 8192, fields.Derived("4 * dim", lambda v: 4 * v["dim"])
    )
    dtype: DType = fields.dtype("Of x and y.", DType.BFLOAT16)
    compute_dtype: DType = fields.dtype("Of the dots' operands.", fields.same_as("dtype"))
    activation: str = fields.choice(
        "swiglu is AlphaFold 3's, and relu AlphaFold 2's.", "swiglu", "relu"
    )
    bias: bool = fields.flag("Every linear layer has a bias.", affects_speed=False)
    eps: float = fields.real("Of the norm.", 1e-12, 1, 1e-5, affects_speed=False)
    split_products: bool = packing.split_products_field()
    backward: bool = backward_field()

    def __post_init__(self) -> None:
        check_backward(self)

    @property
    def gated(self) -> bool:
        return self.activation == "swiglu"

    @property
    def narrowest(self) -> int:
        return min(self.dim, self.hidden_dim)

    @property
    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        wide = dict.fromkeys(["gate", "up"] if self.gated else ["up"], (self.hidden_dim, self.dim))
        layers = {**wide, "down": (self.dim, self.hidden_dim)}
        return packing.weight_shapes(self.dim, layers, biased=list(layers) * self.bias)

    @property
    def padded_hidden(self) -> int:
        return -(-self.hidden_dim // WIDEST_BLOCK) * WIDEST_BLOCK

    @property
    def down_at(self) -> int:
        return (1 + self.gated) * self.padded_hidden * packing.operand_width(self.dim)

    @property
    def down_bias_at(self) -> int:
        return self.down_at + self.padded_hidden * packing.operand_width(self.dim)

    @property
    def signatures(self) -> tuple[Signature, ...]:
        pack = packing.pack_signature(
            self, self.down_bias_at + self.bias * packing.vector_size(self)
        )
        run = Signature(
            arguments={
                "x": Tensor("... DIM", self.dtype, strided=True),
                "mask": packing.mask(self, "..."),
                "weights": Prepared(by=pack),
                "add": Scalar(bool, default=False),
            },
            results={"y": Tensor("... DIM", self.dtype)},
            sizes={"DIM": self.dim},
            launcher="_transition",
            gradients=gradients(self),
        )
        return run, pack
