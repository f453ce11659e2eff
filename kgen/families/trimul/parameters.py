"""What a triangle multiplicative update computes."""

from dataclasses import dataclass

from kgen.kit import fields
from kgen.kit.dtypes import DType
from kgen.kit.family import backward_field
from kgen.kit.pairs import packing
from kgen.kit.pairs.backward import check_backward

_SIXTEEN_BITS = fields.Derived(
    "bfloat16 for a bfloat16 x or with backward, else float16",
    lambda v: DType.BFLOAT16 if v["dtype"] == DType.BFLOAT16 or v["backward"] else DType.FLOAT16,
)


@dataclass(frozen=True, kw_only=True)
class TriMulParameters:
    dim: int = fields.integer("Channels of x and y.", 2, 2048, 128)
    # With fewer, all of a pair's gates can close at once, and leave it nothing but underflow.
    hidden_dim: int = fields.integer("Channels of the triangle product.", 16, 256, 128)
    dtype: DType = fields.dtype("Of x and y.", DType.FLOAT32)
    backward: bool = backward_field()
    compute_dtype: DType = fields.dtype("Of the intermediates and the dots.", _SIXTEEN_BITS)
    direction: str = fields.choice(
        "outgoing sums a[i, k] * b[j, k], and incoming a[k, i] * b[k, j].",
        "outgoing",
        "incoming",
        affects_speed=False,
    )
    gate: str = fields.choice(
        "out_gate acts before to_out (hidden: GPU MODE) or after it (output: AlphaFold).",
        "hidden",
        "output",
    )
    bias: bool = fields.flag("Every linear layer has a bias, as in OpenFold.", affects_speed=False)
    eps: float = fields.real("Of both norms.", 1e-12, 1, 1e-5, affects_speed=False)
    split_products: bool = packing.split_products_field()

    def __post_init__(self) -> None:
        check_backward(self)

    @property
    def gates_hidden(self) -> bool:
        return self.gate == "hidden"

    @property
    def is_competition_form(self) -> bool:
        """Whether this is the function that GPU MODE's trimul problem asks for."""
        form = (self.dtype, self.direction, self.gate, self.bias, self.eps)
        return form == (DType.FLOAT32, "outgoing", "hidden", False, 1e-5)

    @property
    def narrowest(self) -> int:
        return min(self.dim, self.hidden_dim)

    @property
    def gate_dim(self) -> int:
        return self.hidden_dim if self.gates_hidden else self.dim

    @property
    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        """The keys of `weights`, in the order of the formula."""
        projection = (self.hidden_dim, self.dim)
        layers = {
            "norm": (self.dim,),
            "left_proj": projection,
            "left_gate": projection,
            "right_proj": projection,
            "right_gate": projection,
            "out_gate": (self.gate_dim, self.dim),
            "to_out_norm": (self.hidden_dim,),
            "to_out": (self.dim, self.hidden_dim),
        }
        shapes: dict[str, tuple[int, ...]] = {}
        for layer, shape in layers.items():
            shapes[f"{layer}.weight"] = shape
            if self.bias or layer.endswith("norm"):
                shapes[f"{layer}.bias"] = shape[:1]
        return shapes
