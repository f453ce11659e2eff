"""What happens to queries and keys between their projection and attention."""

from dataclasses import dataclass
from typing import Any

from kgen.kit import fields
from kgen.kit.dtypes import DType
from kgen.kit.errors import KgenError
from kgen.kit.family import next_power_of_two
from kgen.kit.signature import Signature, Tensor

ROPE_HELP = "Which elements turn together: i and i + rotary_dim / 2, or neighbours."


@dataclass(frozen=True, kw_only=True)
class RopeParameters:
    heads: int = fields.integer("Of the queries.", 1, 256)
    kv_heads: int = fields.integer("Of the keys and values.", 1, 256, fields.same_as("heads"))
    head_dim: int = fields.integer("Elements in a head.", 2, 512)
    dtype: DType = fields.dtype("Of the queries and keys.", DType.BFLOAT16)
    rope: str = fields.choice(ROPE_HELP, "halves", "pairs", affects_speed=False)
    rotary_dim: int = fields.integer(
        "The first elements of a head, which turn.",
        2,
        512,
        fields.same_as("head_dim"),
        affects_speed=False,
    )
    qk_norm: str = fields.choice(
        "An RMSNorm before the turn: of each head, or over all heads.",
        "none",
        "head",
        "all",
        affects_speed=False,
    )
    eps: float = fields.real("Of that norm.", 0, 1, 1e-6, affects_speed=False)
    weight_offset: int = fields.integer(
        "Added to that norm's weights; Gemma has 1.", 0, 1, 0, affects_speed=False
    )
    weightless_norm: bool = fields.flag(
        "That norm has no weights.", affects_speed=False, quiet=True
    )

    def __post_init__(self) -> None:
        if self.rotates and (self.rotary_dim % 2 or self.rotary_dim > self.head_dim):
            raise KgenError(
                f"rotary_dim: needs an even number up to {self.head_dim}, got {self.rotary_dim}"
            )
        if self.weightless_norm and self.weight_offset:
            raise KgenError("weight_offset: is not for a weightless_norm")
        of_the_norm = {"eps", "weight_offset", "weightless_norm"}
        for name in sorted(fields.without_defaults(self).keys() & of_the_norm):
            if not self.normalizes:
                raise KgenError(f"{name}: needs a qk_norm")

    @property
    def rotates(self) -> bool:
        return self.rope != "none"

    @property
    def normalizes(self) -> bool:
        return self.qk_norm != "none"

    @property
    def is_weighted(self) -> bool:
        return self.normalizes and not self.weightless_norm

    @property
    def norm_weights(self) -> dict[str, Tensor]:
        axes = ("Q_WIDTH", "K_WIDTH") if self.qk_norm == "all" else ("HEAD_DIM",) * 2
        weights = zip(("q_norm_weight", "k_norm_weight"), axes, strict=True)
        return {name: Tensor(axis, self.dtype) for name, axis in weights if self.is_weighted}

    @property
    def sizes(self) -> dict[str, int]:
        sizes = {"HEADS": self.heads, "KV_HEADS": self.kv_heads, "HEAD_DIM": self.head_dim}
        if self.rotates:
            sizes["PAIRS"] = self.rotary_dim // 2
        if self.qk_norm == "all":
            sizes["Q_WIDTH"] = self.heads * self.head_dim
            sizes["K_WIDTH"] = self.kv_heads * self.head_dim
        return sizes

    @property
    def signature(self) -> Signature:
        q, k = (f"... {heads} HEAD_DIM" for heads in ("HEADS", "KV_HEADS"))
        table = Tensor("... PAIRS", tuple({self.dtype: 0, DType.FLOAT32: 0}), strided=True)
        return Signature(
            doc="Return the turned queries and keys.",
            arguments={
                "q": Tensor(q, self.dtype, strided=True),
                "k": Tensor(k, self.dtype, strided=True),
                "cos": table,
                "sin": table,
                **self.norm_weights,
            },
            results={"q_out": Tensor(q, self.dtype), "k_out": Tensor(k, self.dtype)},
            sizes=self.sizes,
            launcher="_rotate",
        )

    @property
    def name_parts(self) -> dict[str, str]:
        return {
            "heads": f"h{self.heads}",
            "kv_heads": f"kv{self.kv_heads}",
            "head_dim": f"d{self.head_dim}",
            "dtype": self.dtype.short,
        }

    @property
    def variables(self) -> dict[str, Any]:
        """Of `rope/heads.py.jinja`."""
        padded = max(next_power_of_two(self.head_dim), 16)
        ragged, weight = padded != self.head_dim, "(1 + weight)" if self.weight_offset else "weight"
        return {
            "rotates": self.rotates,
            "normalizes": self.normalizes,
            "is_weighted": self.is_weighted,
            "padded_dim": padded,
            "ragged": ragged,
            "in_head": ", column < HEAD_DIM, other=0.0" * ragged,
            "head_mask": "(head < COUNT) & (column < HEAD_DIM)" if ragged else "head < COUNT",
            "norm_formula": "x = x * rsqrt(mean(x^2) + eps)" + f" * {weight}" * self.is_weighted,
            "norm_scope": "each head" if self.qk_norm == "head" else "all heads",
            "turn_arguments": ", cos_ptr, sin_ptr" * self.rotates,
            "head_pointers": ["cos_ptr", "sin_ptr"] * self.rotates
            + ["weight_ptr"] * self.is_weighted,
            "q_weight": ", q_norm_weight_ptr" * self.is_weighted,
            "k_weight": ", k_norm_weight_ptr" * self.is_weighted,
            "weight_parameter": ", weight_ptr" * self.is_weighted,
        }
