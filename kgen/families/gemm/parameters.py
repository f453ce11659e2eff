"""What a matrix product computes."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from kgen.kit import fields
from kgen.kit.dtypes import DType
from kgen.kit.errors import KgenError
from kgen.kit.family import backward_field, coerce_field
from kgen.kit.signature import Gradients, Signature, Tensor


class Operands(NamedTuple):
    """All that a tile's footprint depends on."""

    itemsize: int
    products: int


@dataclass(frozen=True, kw_only=True)
class Product:
    """What a product is whichever way its weights are stored."""

    n: int = fields.integer("Rows of B: the layer's output features.", 1, 2**20)
    k: int = fields.integer("Columns of A and B: the layer's input features.", 1, 2**18)
    dtype: DType = fields.dtype("Of every tensor.", DType.FLOAT16)
    bias: bool = fields.flag("Add a vector of N to each row of the product.")
    epilogue: str = fields.choice(
        "What follows the bias. A _mul gates B's second half by its first; add takes a residual.",
        "none",
        "gelu",
        "silu",
        "silu_mul",
        "add",
        "gelu_mul",
        "gelu_tanh_mul",
        "gelu_tanh",
        "relu2",
    )
    alpha: float = fields.real("Scales the product and its bias.", -(2**16), 2**16, 1.0)
    prologue: str = fields.choice("What A goes through first.", "none", "rmsnorm")
    eps: float = fields.real("Of the prologue's norm.", 0, 1, 1e-5)
    weight_offset: int = fields.integer("Added to the norm's weight; Gemma has 1.", 0, 1, 0)
    rounding: str = fields.choice(
        "deferred may apply the norm's scale after the sum. llama rounds as transformers does.",
        "deferred",
        "llama",
    )
    early_loads: bool = fields.flag(
        "Add a GEMV for the smallest batches, which reads B before the kernels ahead have ended."
    )
    parts: int = fields.integer("The most weights that one launch takes.", 3, 4, 3, quiet=True)

    def __post_init__(self) -> None:
        if self.gated and self.n % 2:
            raise KgenError(f"n: epilogue = {self.epilogue} needs an even number, got {self.n}")
        if self.gated and "parts" in fields.without_defaults(self):
            raise KgenError(f"parts: is not for epilogue = {self.epilogue}, which takes two halves")
        for name in fields.without_defaults(self).keys() & {"eps", "weight_offset", "rounding"}:
            if not self.normalizes:
                raise KgenError(f"{name}: needs prologue = rmsnorm")

    @property
    def gated(self) -> bool:
        return self.epilogue.endswith("_mul")

    @property
    def activation(self) -> str | None:
        return None if self.epilogue in ("none", "add") else self.epilogue.removesuffix("_mul")

    @property
    def normalizes(self) -> bool:
        return self.prologue == "rmsnorm"

    @property
    def rounds_early(self) -> bool:
        return self.rounding == "llama" and self.dtype != DType.FLOAT32

    @property
    def adds(self) -> bool:
        return self.epilogue == "add"

    @property
    def products(self) -> int:
        """How many rows of B go into one column of the output."""
        return 2 if self.gated else 1

    @property
    def columns(self) -> int:
        """Of the output."""
        return self.n // self.products

    @property
    def most_parts(self) -> int:
        """Weights in one launch: a gate and its up projection, or such as those of q, k and v."""
        return 2 if self.gated else self.parts

    @property
    def signature(self) -> Signature:
        raise NotImplementedError

    def signature_with(self, weights: Mapping[str, Tensor], **sizes: int) -> Signature:
        dtype, parts = self.dtype, self.most_parts
        out = Tensor("... COLUMNS" if self.gated else "... N", dtype, strided=True)
        arguments = {
            "A": Tensor("... K", dtype, strided=True),
            **weights,
            **({"bias": Tensor("N", dtype, parts=parts)} if self.bias else {}),
            **({"residual": out} if self.adds else {}),
            **({"norm_weight": Tensor("K", dtype)} if self.normalizes else {}),
        }
        gated = {"COLUMNS": self.columns} if self.gated else {}
        return Signature(
            doc="Return the product, in `out` if it is given.",
            arguments=arguments,
            results={"out": out},
            sizes={"N": self.n, "K": self.k, **gated, **sizes},
            launcher="_multiply",
            takes_out=True,
        )


@dataclass(frozen=True, kw_only=True)
class GemmParameters(Product):
    batch_invariant: bool = fields.flag("Give a row the same bits in a batch of any size.")
    coerce: bool = coerce_field()
    backward: bool = backward_field()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.early_loads and self.batch_invariant:
            raise KgenError("early_loads: its kernel adds in another order than batch_invariant's")
        if self.backward and self.coerce:
            raise KgenError("backward: coerce would hide its conversions from autograd")
        if self.backward and self.batch_invariant and self.activation:
            raise KgenError("backward: before an activation, its product is not batch_invariant")

    @cached_property
    def operands(self) -> Operands:
        return Operands(self.dtype.itemsize, self.products)

    @cached_property
    def signature(self) -> Signature:
        B = Tensor("N K", self.dtype, strided=True, parts=self.most_parts, equal_parts=self.gated)
        gradients = self.gradients if self.backward else None
        return replace(self.signature_with({"B": B}), coerce=self.coerce, gradients=gradients)

    @property
    def gradients(self) -> Gradients:
        names = ("A", "B", *["bias"] * self.bias, *["norm_weight"] * self.normalizes)
        keeps = ("product",) if self.activation else ()
        same_as = {"residual": "out"} if self.adds else {}
        return Gradients(of=names, saves=names, keeps=keeps, same_as=same_as)

    @property
    def suits_cublas(self) -> bool:
        """Whether torch's product, after any norm, is all there is to compute."""
        is_plain = self.epilogue == "none" and self.alpha == 1
        return is_plain and self.dtype.itemsize == 2 and not self.batch_invariant

    def tiles_across(self, block_n: int) -> int:
        """About. Of four parts two are narrow, and each of those is padded to a block."""
        padding = 1 << block_n.bit_length() - 1 if self.parts == 4 else 0
        return -(-(self.columns + padding) // block_n)

    @property
    def aligned(self) -> bool:
        """Whether the rows of contiguous operands start on multiples of 16 bytes."""
        return self.k * self.dtype.itemsize % 16 == 0
