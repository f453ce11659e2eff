"""What a head and its loss compute."""

from dataclasses import dataclass
from functools import cached_property

from kgen.kit import fields
from kgen.kit.dtypes import DType, Storage
from kgen.kit.errors import KgenError
from kgen.kit.family import backward_field
from kgen.kit.signature import Gradients, Signature, Tensor

GROUP = 256  # columns; the widest tile of cuBLAS
FEWEST_CHUNKS = 8
CHUNK_BYTES = 2**28


@dataclass(frozen=True, kw_only=True)
class LossParameters:
    hidden_size: int = fields.integer("Features of a token.", 1, 2**16)
    vocab_size: int = fields.integer("Logits of a token.", 1, 2**21)
    dtype: DType = fields.dtype("Of x and the weight. The loss is float32.", DType.BFLOAT16)
    bias: bool = fields.flag("Add a vector to each token's logits.", affects_speed=False)
    reduction: str = fields.choice(
        "mean divides the sum by the tokens that are not ignored, or by the caller's count.",
        "mean",
        "sum",
        "none",
        affects_speed=False,
    )
    ignore_index: int = fields.integer(
        "The label of a token without a loss.", -(2**31), 2**31 - 1, -100, affects_speed=False
    )
    label_smoothing: float = fields.real(
        "The fraction of a label that is spread over the vocabulary.",
        0,
        1,
        0.0,
        affects_speed=False,
    )
    logit_scale: float = fields.real(
        "Multiplies the logits, as in Granite.", 2**-16, 2**16, 1.0, affects_speed=False
    )
    softcap: float = fields.real(
        "Then they become softcap * tanh(logits / softcap), as in Gemma; 0 for no cap.", 0, 1e3, 0.0
    )
    chunks: str = fields.choice(
        "What is cut. With tokens it is faster, and holds the weight's gradient in float32.",
        "vocabulary",
        "tokens",
    )
    backward: bool = backward_field(default=True)

    def __post_init__(self) -> None:
        if 0 < self.softcap < 1e-3:
            raise KgenError(f"softcap: needs 0, or at least 0.001, got {self.softcap}")
        if self.chunks == "tokens" and self.reduction == "none":
            raise KgenError("chunks: tokens needs a reduction, since it sums their gradients early")

    @property
    def head(self) -> list[str]:
        return ["weight", *["bias"] * self.bias]

    @cached_property
    def arguments(self) -> dict[str, Tensor]:
        """Labels are no index, since one out of range is an error that ends a GPU's context."""
        numbers = (Storage.INT64, DType.FLOAT32)
        count = Tensor("", numbers, others="real", optional=True, omittable=True)
        return {
            "x": Tensor("... HIDDEN", self.dtype),
            "weight": Tensor("VOCAB HIDDEN", self.dtype),
            **({"bias": Tensor("VOCAB", self.dtype)} if self.bias else {}),
            "labels": Tensor("...", Storage.INT64),
            **({"count": count} if self.reduction == "mean" else {}),
        }

    @property
    def gradients(self) -> Gradients:
        of, by_tokens = ("x", *self.head), self.chunks == "tokens"
        keeps = tuple(f"{name}_sums" for name in of) if by_tokens else ("kept", "totals")
        return Gradients(of=of, saves=(*self.arguments,), keeps=keeps, looks_ahead=by_tokens)

    @cached_property
    def signature(self) -> Signature:
        return Signature(
            doc="Return the loss.",
            arguments=self.arguments,
            results={"loss": Tensor("..." if self.reduction == "none" else "", DType.FLOAT32)},
            sizes={"HIDDEN": self.hidden_size, "VOCAB": self.vocab_size},
            launcher="_score",
            gradients=self.gradients if self.backward else None,
        )
