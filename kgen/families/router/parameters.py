"""How a mixture's router scores its experts and chooses among them."""

from dataclasses import dataclass
from functools import cached_property

from kgen.kit import fields
from kgen.kit.dtypes import DType, Storage
from kgen.kit.errors import KgenError
from kgen.kit.signature import Signature, Tensor


@dataclass(frozen=True, kw_only=True)
class RouterParameters:
    hidden_size: int = fields.integer("Channels of a token.", 1, 2**14)
    experts: int = fields.integer("How many there are.", 1, 1024)
    top_k: int = fields.integer("How many a token goes through.", 1, 32)
    dtype: DType = fields.dtype("Of the tokens.", DType.BFLOAT16)
    eps: float = fields.real("Of the norm.", 0, 1, 1e-5, affects_speed=False)
    rounding: str = fields.choice(
        "float32 rounds the norm once, at its end. llama also rounds before the weight.",
        "float32",
        "llama",
        affects_speed=False,
    )
    input_scales: bool = fields.flag(
        "Take a vector that stands for the norm's weight in the logits.", affects_speed=False
    )
    alpha: float = fields.real("Scales the product.", -(2**16), 2**16, 1.0, affects_speed=False)
    bias: bool = fields.flag("Add a vector to the logits.", affects_speed=False)
    round_logits: bool = fields.flag("To dtype, before the choice.", affects_speed=False)
    scoring: str = fields.choice("Of the logits.", "softmax", "sigmoid", affects_speed=False)
    choice_bias: bool = fields.flag(
        "Take a bias on the scores, which steers the choice alone.", affects_speed=False
    )
    groups: int = fields.integer("Of neighbouring experts.", 1, 32, 1, affects_speed=False)
    top_groups: int = fields.integer(
        "Those that a token may choose in.", 1, 32, fields.same_as("groups"), affects_speed=False
    )
    renormalize: bool = fields.flag("Scale the chosen scores to a sum of one.", affects_speed=False)
    scale: float = fields.real("On the scores, after that.", 0, 2**16, 1.0, affects_speed=False)
    expert_scales: bool = fields.flag("Take a further factor for each.", affects_speed=False)

    def __post_init__(self) -> None:
        if self.experts % self.groups or (self.groups > 1 and self.group_size < 2):
            raise KgenError(f"groups: needs to divide experts into two or more, got {self.groups}")
        if self.top_groups > self.groups:
            raise KgenError(f"top_groups: needs to be at most groups, got {self.top_groups}")
        if self.top_k > (most := self.top_groups * self.group_size):
            raise KgenError(f"top_k: needs to be at most the {most} to choose from")

    @property
    def group_size(self) -> int:
        return self.experts // self.groups

    @property
    def limits_groups(self) -> bool:
        return self.top_groups < self.groups

    @property
    def rounds_early(self) -> bool:
        return self.rounding == "llama" and self.dtype != DType.FLOAT32

    @property
    def weight_dtypes(self) -> tuple[DType, ...]:
        """Releases of transformers differ in which of a router's tensors they keep in float32."""
        return tuple(dict.fromkeys((self.dtype, DType.FLOAT32)))

    @cached_property
    def logits(self) -> Signature:
        token, vector = Tensor("... HIDDEN", self.dtype), Tensor("HIDDEN", self.dtype)
        return Signature(
            doc="Return the normalized tokens, and their logits.",
            arguments={
                "x": token,
                "norm_weight": vector,
                "weight": Tensor("EXPERTS HIDDEN", self.weight_dtypes),
                **({"input_scales": vector} if self.input_scales else {}),
                **({"bias": Tensor("EXPERTS", self.dtype)} if self.bias else {}),
            },
            results={"normalized": token, "logits": Tensor("... EXPERTS", DType.FLOAT32)},
            sizes=self._sizes,
            launcher="_project",
        )

    @cached_property
    def choose(self) -> Signature:
        return Signature(
            name="choose",
            doc="Return each token's experts, the best first, and their scores.",
            arguments={
                "logits": Tensor("... EXPERTS", DType.FLOAT32),
                **dict.fromkeys(
                    ["choice_bias"] * self.choice_bias, Tensor("EXPERTS", self.weight_dtypes[::-1])
                ),
                **({"expert_scales": Tensor("EXPERTS", self.dtype)} if self.expert_scales else {}),
            },
            results={
                "experts": Tensor("... TOP_K", Storage.INT32),
                "scores": Tensor("... TOP_K", DType.FLOAT32),
            },
            sizes=self._sizes,
            launcher="_select",
        )

    @property
    def _sizes(self) -> dict[str, int]:
        return {"HIDDEN": self.hidden_size, "EXPERTS": self.experts, "TOP_K": self.top_k}
