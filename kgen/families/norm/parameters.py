"""What a norm computes."""

from dataclasses import dataclass, replace
from typing import ClassVar

from kgen.kit import fields
from kgen.kit.dtypes import DType
from kgen.kit.errors import KgenError
from kgen.kit.family import backward_field, coerce_field
from kgen.kit.signature import Gradients, Signature, Tensor


@dataclass(frozen=True, kw_only=True)
class NormParameters:
    hidden_size: int = fields.integer("Elements in a row.", 1, 2**20)
    dtype: DType = fields.dtype("Of the input.", DType.BFLOAT16)
    weight_dtype: DType = fields.dtype("Of the weight and any bias.", fields.same_as("dtype"))
    out_dtype: DType = fields.dtype("Of the output.", fields.same_as("dtype"))
    eps: float = fields.real("Added under the square root.", 0, 1, 1e-5, affects_speed=False)
    coerce: bool = coerce_field()
    backward: bool = backward_field()

    fused: ClassVar[bool] = False
    centred: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if self.backward and self.coerce:
            raise KgenError("backward: coerce would hide its conversions from autograd")

    @property
    def offset(self) -> float:
        return 0.0

    @property
    def rounds_early(self) -> bool:
        return False

    @property
    def in_place(self) -> bool:
        return False

    @property
    def returns_sum(self) -> bool:
        return False

    @property
    def has_bias(self) -> bool:
        return False

    @property
    def adds(self) -> bool:
        return False

    @property
    def scales(self) -> bool:
        return False

    @property
    def row_inputs(self) -> list[str]:
        return ["hidden_states", "residual"] if self.fused else ["x", *["residual"] * self.adds]

    @property
    def vectors(self) -> list[str]:
        return ["weight", *["bias"] * self.has_bias]

    @property
    def saved_rows(self) -> list[str]:
        """For the backward pass. A sum stands for its terms if it is what was normalized."""
        if self.returns_sum and (self.rounds_early or self.dtype == DType.FLOAT32):
            return ["total"]
        return self.row_inputs if self.fused else ["x"]

    @property
    def gradients(self) -> Gradients:
        first, *residual = self.row_inputs
        return Gradients(
            of=(first, *self.vectors),
            saves=(*self.saved_rows, "weight"),
            same_as=dict.fromkeys(residual, first if self.fused else "out"),
        )

    @property
    def signature(self) -> Signature:
        rows = Tensor("... HIDDEN", self.dtype, strided=True)
        results = {"out": Tensor("... HIDDEN", self.out_dtype, strided=True)}
        doc = "Return the normalized rows, in `out` if it is given."
        if self.returns_sum:
            results["total"] = Tensor("... HIDDEN", self.dtype)
            doc = "Return the output, in `out` if it is given, and the sum."
        elif self.in_place:
            rows, results = replace(rows, role="written"), {}
            doc = "Write the output over `hidden_states` and the sum over `residual`; return both."
        return Signature(
            doc=doc,
            arguments=dict.fromkeys(self.row_inputs, rows)
            | dict.fromkeys(self.vectors, Tensor("HIDDEN", self.weight_dtype))
            | ({"scale": Tensor("1", self.dtype)} if self.scales else {}),
            results=results,
            sizes={"HIDDEN": self.hidden_size},
            launcher="_normalize",
            takes_out=not self.in_place,
            coerce=self.coerce,
            gradients=self.gradients if self.backward else None,
        )


@dataclass(frozen=True, kw_only=True)
class LayerNormParameters(NormParameters):
    bias: bool = fields.flag("Take a bias, and add it after the weight.", True, affects_speed=False)

    centred = True

    @property
    def has_bias(self) -> bool:
        return self.bias


@dataclass(frozen=True, kw_only=True)
class _RmsParameters(NormParameters):
    weight_offset: int = fields.integer(
        "Added to the weight in float32; Gemma has 1.", 0, 1, 0, affects_speed=False
    )
    rounding: str = fields.choice(
        "float32 rounds once, at the end. llama also rounds the sum and the normalized value.",
        "float32",
        "llama",
        affects_speed=False,
    )

    @property
    def offset(self) -> float:
        return float(self.weight_offset)

    @property
    def rounds_early(self) -> bool:
        return self.rounding == "llama" and self.dtype != DType.FLOAT32


@dataclass(frozen=True, kw_only=True)
class RmsNormParameters(_RmsParameters):
    epilogue: str = fields.choice(
        "add takes a residual, and adds it to the normalized rows. add_scale also scales that sum.",
        "none",
        "add",
        "add_scale",
        affects_speed=False,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.scales and self.backward:
            raise KgenError("backward: is not for epilogue = add_scale")

    @property
    def adds(self) -> bool:
        return self.epilogue != "none"

    @property
    def scales(self) -> bool:
        return self.epilogue == "add_scale"


@dataclass(frozen=True, kw_only=True)
class FusedAddRmsNormParameters(_RmsParameters):
    residual: str = fields.choice(
        "What becomes of the sum: dropped, returned as well, or written over the residual.",
        "discard",
        "return",
        "inplace",
    )

    fused = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.in_place and self.backward:
            raise KgenError("backward: residual = inplace overwrites what it needs; use return")
        if self.in_place and self.out_dtype != self.dtype:
            raise KgenError(f"out_dtype: residual = inplace needs it to be {self.dtype}")
        if self.in_place and self.coerce:
            raise KgenError("coerce: residual = inplace cannot write into a converted copy")

    @property
    def in_place(self) -> bool:
        return self.residual == "inplace"

    @property
    def returns_sum(self) -> bool:
        return self.residual == "return"
