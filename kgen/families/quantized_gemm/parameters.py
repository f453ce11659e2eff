"""What a matrix product over quantized weights computes."""

from dataclasses import dataclass, replace
from functools import cached_property

from kgen.families.gemm.parameters import Product
from kgen.families.quantized_gemm import formats
from kgen.kit import fields
from kgen.kit.dtypes import DType, Storage
from kgen.kit.errors import KgenError
from kgen.kit.signature import Signature, Tensor
from kgen.patcher.quantized.scheme import FP8_STEP, Scheme


@dataclass(frozen=True, kw_only=True)
class QuantizedParameters(Product):
    dtype: DType = fields.dtype("Of all but the packed weights and their scales.", DType.FLOAT16)
    weights: str = fields.choice("What B holds. fp8 is e4m3.", *formats.STORAGE)
    group_size: int = formats.group_size_field("Columns of B")
    scale_rows: int = fields.power_of_two("Rows of FP8 weights that share a scale.", 1, 256, 1)
    zero_points: bool = fields.flag("Take each group's zero, which is otherwise 8, or 128 in int8.")
    act_order: bool = fields.flag("Take the column of A that each column of B multiplies.")
    fp8_activations: bool = fields.flag("Allow rounding A to FP8, for the FP8 tensor cores.")
    fp8_input: bool = fields.flag("Take A in FP8, with a scale for each 128 columns of a row.")
    fp8_output: bool = fields.flag("Return a gated result in the form that fp8_input takes.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dtype == DType.FLOAT32:
            raise KgenError("dtype: quantized weights need float16 or bfloat16")
        formats.settle_group_size(self, "group_size")
        others = [] if self.scheme.is_integer else ["zero_points", "act_order"]
        others += ["scale_rows", "fp8_activations"] * self.scheme.in_words
        for name in sorted(fields.without_defaults(self).keys() & others):
            raise KgenError(f"{name}: is not for weights = {self.weights}")
        if self.scheme.in_words and self.k % 32:
            raise KgenError(f"k: weights = {self.weights} needs a multiple of 32, got {self.k}")
        if self.gated and self.columns % self.scale_rows:
            raise KgenError(f"scale_rows: needs to divide each half of n, which is {self.columns}")
        self._check_fp8_ends()

    def _check_fp8_ends(self) -> None:
        if self.fp8_input and (self.normalizes or not self.suits_fp8_cores):
            raise KgenError(
                f"fp8_input: needs fp8_activations, no prologue, and k in groups of {FP8_STEP}"
            )
        if self.fp8_output and not (self.gated and self.columns % FP8_STEP == 0):
            raise KgenError(f"fp8_output: needs a gated epilogue, and {2 * FP8_STEP} to divide n")
        if self.fp8_output and (self.fp8_input or not self.fp8_activations):
            raise KgenError("fp8_output: needs fp8_activations, and no fp8_input")
        if self.early_loads and not self.has_gemv:
            raise KgenError("early_loads: is not for fp8_input or fp8_output")

    @property
    def has_gemv(self) -> bool:
        """Only many rows are worth passing on in FP8."""
        return not (self.fp8_input or self.fp8_output)

    @cached_property
    def scheme(self) -> Scheme:
        return Scheme(**{name: getattr(self, name) for name in Scheme.__dataclass_fields__})

    @property
    def width(self) -> int:
        """Elements in a row of B."""
        return self.k * self.scheme.bits // 32 if self.scheme.in_words else self.k

    @property
    def aligned(self) -> bool:
        """Whether the rows of A and of B start on multiples of 16 bytes."""
        return self.k % 16 == 0

    @property
    def suits_fp8_cores(self) -> bool:
        return self.scheme.suits_fp8_cores(self.k)

    @cached_property
    def signature(self) -> Signature:
        parts, (blocks, groups) = self.most_parts, self.scheme.scales_shape(self.n, self.k)
        scale_dtypes = formats.scale_dtypes(self.scheme, self.dtype)
        storage = formats.STORAGE[self.weights]
        rows = {"BLOCKS": blocks} if self.scale_rows > 1 else {}
        weights = {
            "B": Tensor("N K", storage, parts=parts, equal_parts=self.gated),
            "scales": Tensor("BLOCKS GROUPS" if rows else "N GROUPS", scale_dtypes, parts=parts),
        }
        if self.zero_points:
            weights["zeros"] = Tensor("N GROUPS", self.dtype, parts=parts)
        if self.scheme.has_row_scales:
            weights["row_scales"] = Tensor("N 1", DType.FLOAT32, parts=parts)
        if self.act_order:
            weights["order"] = Tensor("K", Storage.INT32, role="index", indexes="K")
        return self._with_fp8_ends(self.signature_with(weights, GROUPS=groups, **rows))

    def _with_fp8_ends(self, signature: Signature) -> Signature:
        if self.fp8_input:
            A = {"A": Tensor("... K", Storage.FLOAT8_E4M3)}
            A["a_scales"] = Tensor("... A_GROUPS", DType.FLOAT32)
            sizes = {**signature.sizes, "A_GROUPS": self.k // FP8_STEP}
            signature = replace(signature, arguments={**A, **signature.arguments, **A}, sizes=sizes)
        if self.fp8_output:
            results = {"out": Tensor("... COLUMNS", Storage.FLOAT8_E4M3)}
            results["out_scales"] = Tensor("... OUT_GROUPS", DType.FLOAT32)
            sizes = {**signature.sizes, "OUT_GROUPS": self.columns // FP8_STEP}
            doc = "Return the product in FP8, and its scales."
            signature = replace(signature, doc=doc, results=results, sizes=sizes, takes_out=False)
        return signature
