"""What a mixture of experts computes."""

from dataclasses import dataclass
from functools import cached_property

from kgen.kit import fields
from kgen.kit.dtypes import DType
from kgen.kit.errors import KgenError
from kgen.kit.signature import Signature, Tensor


@dataclass(frozen=True, kw_only=True)
class MoeParameters:
    hidden_size: int = fields.integer("Channels of a token.", 1, 2**15)
    intermediate_size: int = fields.integer("Channels inside one expert.", 1, 2**16)
    experts: int = fields.integer("How many there are.", 1, 1024)
    top_k: int = fields.integer("How many a token goes through.", 1, 32)
    dtype: DType = fields.dtype("Of the activations and the weights.", DType.BFLOAT16)
    renormalize: bool = fields.flag(
        "Scale a token's chosen probabilities to a sum of one.", affects_speed=False
    )
    shared_expert: bool = fields.flag(
        "Add a shared expert's output, gated by one more logit.", affects_speed=False
    )

    def __post_init__(self) -> None:
        if self.top_k > self.experts:
            raise KgenError(f"top_k: needs to be at most experts, {self.experts}, not {self.top_k}")

    @property
    def few_tokens(self) -> int:
        """Up to here, tokens seldom meet in an expert, so each reads its own."""
        return min(max(self.experts // (2 * self.top_k), 1), 4)

    def tokens_for(self, rows: int) -> int:
        """How many give the average expert this many rows."""
        return rows * self.experts // self.top_k

    @cached_property
    def signature(self) -> Signature:
        token, logits = Tensor("... HIDDEN", self.dtype), "EXPERTS" + "+1" * self.shared_expert
        arguments = {
            "x": Tensor("... HIDDEN", self.dtype, strided=True),
            "logits": Tensor(f"... {logits}", self.dtype),
            "gate_up": Tensor("EXPERTS GATE_UP HIDDEN", self.dtype),
            "down": Tensor("EXPERTS HIDDEN INTERMEDIATE", self.dtype),
            **({"shared": token} if self.shared_expert else {}),
            "residual": Tensor("... HIDDEN", self.dtype, optional=True, omittable=True),
        }
        sizes = {
            "HIDDEN": self.hidden_size,
            "INTERMEDIATE": self.intermediate_size,
            "GATE_UP": 2 * self.intermediate_size,
            "EXPERTS": self.experts,
        }
        return Signature(
            doc="Return each token's weighted sum over its experts.",
            arguments=arguments,
            results={"y": token},
            sizes=sizes,
            launcher="_mix",
        )
