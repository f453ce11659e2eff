"""What the low-rank adapters of some linear layers compute."""

from dataclasses import dataclass
from functools import cached_property

from kgen.kit import fields
from kgen.kit.dtypes import DType
from kgen.kit.errors import KgenError
from kgen.kit.family import next_power_of_two
from kgen.kit.signature import Argument, Scalar, Signature, Tensor


@dataclass(frozen=True, kw_only=True)
class LoraParameters:
    k: int = fields.integer("The layers' input features.", 1, 2**18)
    rank: int = fields.integer("Of each adapter.", 1, 256)
    adapters: int = fields.integer("Layers of one input, like q, k and v.", 1, 4, 1)
    dtype: DType = fields.dtype("Of the activations.", DType.BFLOAT16)
    weight_dtype: DType = fields.dtype("Of A and B.", fields.same_as("dtype"))
    epilogue: str = fields.choice(
        "A _mul gates the second layer's result by the first one's.",
        "none",
        "silu_mul",
        "gelu_mul",
        "gelu_tanh_mul",
    )
    prologue: str = fields.choice("What x goes through first.", "none", "rmsnorm")
    eps: float = fields.real("Of the prologue's norm.", 0, 1, 1e-5, affects_speed=False)
    weight_offset: int = fields.integer(
        "Added to the norm's weight; Gemma has 1.", 0, 1, 0, affects_speed=False
    )

    def __post_init__(self) -> None:
        if self.activation and self.adapters != 2:
            raise KgenError(f"adapters: epilogue = {self.epilogue} needs 2, got {self.adapters}")
        for name in sorted(fields.without_defaults(self).keys() & {"eps", "weight_offset"}):
            if not self.normalizes:
                raise KgenError(f"{name}: needs prologue = rmsnorm")

    @property
    def activation(self) -> str | None:
        return None if self.epilogue == "none" else self.epilogue.removesuffix("_mul")

    @property
    def normalizes(self) -> bool:
        return self.prologue == "rmsnorm"

    @property
    def padded_rank(self) -> int:
        return max(next_power_of_two(self.rank), 16)

    @cached_property
    def signature(self) -> Signature:
        arguments: dict[str, Argument] = {"x": Tensor("rows K", self.dtype, strided=True)}
        for index in range(self.adapters):
            n = "n" if self.activation else f"n{index}"
            arguments[f"y{index}"] = Tensor(
                f"rows {n}", self.dtype, role="read" if self.activation else "written", strided=True
            )
            arguments[f"A{index}"] = Tensor("RANK K", self.weight_dtype)
            arguments[f"B{index}"] = Tensor(f"{n} RANK", self.weight_dtype)
            arguments[f"scale{index}"] = Scalar(float, example=0.5 + index)
        if self.normalizes:
            arguments["norm_weight"] = Tensor("K", self.dtype)
        return Signature(
            doc="Return the gated result." if self.activation else "Add to each y, and return it.",
            arguments=arguments,
            results={"out": Tensor("rows n", self.dtype)} if self.activation else {},
            sizes={"K": self.k, "RANK": self.rank},
            launcher="_adapt",
        )
