"""What a gated delta net computes, and what its two entry points take."""

from dataclasses import dataclass, replace
from functools import cached_property

from kgen.kit import fields
from kgen.kit.dtypes import DType
from kgen.kit.errors import KgenError
from kgen.kit.recurrent.signatures import Recurrent
from kgen.kit.signature import Signature, Tensor


@dataclass(frozen=True, kw_only=True)
class DeltaNetParameters(Recurrent):
    key_heads: int = fields.integer("Heads of the queries and the keys.", 1, 256)
    value_heads: int = fields.integer("A multiple of key_heads. Each has a state.", 1, 256)
    key_dim: int = fields.power_of_two("Size of a query or key head.", 16, 128, 128)
    value_dim: int = fields.power_of_two("Size of a value head.", 16, 128, 128)
    taps: int = fields.integer("Tokens that the convolution sees.", 2, 8, 4)
    eps: float = fields.real("Of the gated norm.", 1e-30, 1, 1e-6, affects_speed=False)
    dtype: DType = fields.dtype("Of the projections and the output.", DType.BFLOAT16)
    layout: str = fields.choice(
        "Of a row of projections: Qwen3.5's, or Qwen3-Next's, which goes by key head.",
        "split",
        "interleaved",
        affects_speed=False,
    )
    drafts: bool = fields.flag(
        "Add `steps`, with which speculative decoding checks drafts.",
        affects_speed=False,
        quiet=True,
    )
    early_loads: bool = fields.flag(
        "A step reads all but x before the kernels ahead have ended.", affects_speed=False
    )

    def __post_init__(self) -> None:
        if self.value_heads % self.key_heads:
            needed = f"a multiple of key_heads ({self.key_heads})"
            raise KgenError(f"value_heads: needs {needed}, got {self.value_heads}")

    @cached_property
    def steps(self) -> Signature:
        return replace(
            self.step,
            name="steps",
            doc="Like `run` on each token in turn, with `lengths` one more each time.",
            arguments={**self.step.arguments, "x": Tensor("tokens batch WIDTH", self.dtype)},
            results={"y": Tensor("tokens batch OUT_WIDTH", self.dtype)},
            launcher="_in_turn",
        )

    @property
    def group(self) -> int:
        """The value heads that share a key head."""
        return self.value_heads // self.key_heads

    @property
    def channels(self) -> int:
        """Of the convolution: all queries, keys and values."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def width(self) -> int:
        """Of a row of projections: the channels, and each value head's z, b and a."""
        return self.channels + self.value_heads * (self.value_dim + 2)

    @property
    def chunk(self) -> int:
        """Without tensor cores, a longer chunk only adds arithmetic."""
        return 32 if self.dtype is DType.FLOAT32 else 64

    @property
    def vector_dtypes(self) -> tuple[DType, ...]:
        """Checkpoints keep A_log, dt_bias or the norm's weight in float32."""
        return tuple(dict.fromkeys((self.dtype, DType.FLOAT32)))

    @property
    def sizes(self) -> dict[str, int]:
        return {
            "KEY_HEADS": self.key_heads,
            "VALUE_HEADS": self.value_heads,
            "KEY_DIM": self.key_dim,
            "VALUE_DIM": self.value_dim,
            "TAPS": self.taps,
            "CHANNELS": self.channels,
            "WIDTH": self.width,
            "OUT_WIDTH": self.value_heads * self.value_dim,
        }

    @property
    def state(self) -> str:
        return "VALUE_HEADS KEY_DIM VALUE_DIM"

    @property
    def weights(self) -> dict[str, Tensor]:
        return {
            "A_log": Tensor("VALUE_HEADS", self.vector_dtypes),
            "dt_bias": Tensor("VALUE_HEADS", self.vector_dtypes),
            "norm_weight": Tensor("VALUE_DIM", self.vector_dtypes),
        }
