"""What a mixture of experts computes."""

from dataclasses import dataclass, replace
from functools import cached_property

from kgen.families.quantized_gemm import formats
from kgen.kit import fields
from kgen.kit.dtypes import DType, Storage
from kgen.kit.errors import KgenError
from kgen.kit.signature import Signature, Tensor
from kgen.patcher.quantized.scheme import FP4_GROUPS, Scheme

PROJECTIONS = ("gate_up", "down")
_GROUP_FIELDS = ("group_size", "down_group_size")


@dataclass(frozen=True, kw_only=True)
class MoeParameters:
    hidden_size: int = fields.integer("Channels of a token.", 1, 2**15)
    intermediate_size: int = fields.integer("Channels inside one expert.", 1, 2**16)
    experts: int = fields.integer("How many there are.", 1, 1024)
    top_k: int = fields.integer("How many a token goes through.", 1, 32)
    dtype: DType = fields.dtype("Of the activations, and of plain weights.", DType.BFLOAT16)
    renormalize: bool = fields.flag(
        "Scale a token's chosen probabilities to a sum of one.", affects_speed=False
    )
    shared_expert: bool = fields.flag(
        "Add a shared expert's output, gated by one more logit.", affects_speed=False
    )
    weights: str = fields.choice("What the experts hold. fp8 is e4m3.", "plain", *formats.STORAGE)
    group_size: int = formats.group_size_field("Quantized columns")
    scale_rows: int = fields.power_of_two("Rows of FP8 weights that share a scale.", 1, 256, 1)
    zero_points: bool = fields.flag("Take each group's zero, which is otherwise 8, or 128 in int8.")
    down_group_size: int = fields.integer(
        "The group_size of down.", 0, 1024, fields.same_as("group_size"), quiet=True
    )
    act_order: bool = fields.flag(
        "Take the order in which each gate and up projection stores its columns.", quiet=True
    )
    routing: str = fields.choice(
        "From a softmax of logits, or given as experts and scores, such as `router` chooses.",
        "softmax",
        "given",
        affects_speed=False,
        quiet=True,
    )
    activation: str = fields.choice(
        "Of the gate. relu2 has no gate, and clamped_swiglu is gpt-oss's.",
        *("silu", "gelu_tanh", "relu2", "clamped_swiglu"),
        quiet=True,
    )
    limit: float = fields.real("Of clamped_swiglu.", 0, 2**16, 7.0, affects_speed=False, quiet=True)
    bias: bool = fields.flag("Take a bias for each projection.", affects_speed=False, quiet=True)
    layout: str = fields.choice(
        "Gates lie above their ups, or alternate with them, or do so in weights of [K, N].",
        *("halves", "interleaved", "transposed"),
        quiet=True,
    )

    def __post_init__(self) -> None:
        if self.top_k > self.experts:
            raise KgenError(f"top_k: needs to be at most experts, {self.experts}, not {self.top_k}")
        self._check_form()
        for_integers = ("zero_points", "act_order")
        unused = {"plain": (*_GROUP_FIELDS, "scale_rows", *for_integers), "fp8": for_integers}
        unused |= dict.fromkeys(FP4_GROUPS, ("scale_rows", *for_integers))
        for name in unused.get(self.weights, ("scale_rows",)):
            if name in fields.without_defaults(self):
                raise KgenError(f"{name}: is not for weights = {self.weights}")
        if self.weights == "plain":
            return
        if self.dtype == DType.FLOAT32:
            raise KgenError("dtype: quantized weights need float16 or bfloat16")
        for name in _GROUP_FIELDS:
            formats.settle_group_size(self, name)
        for name in ("hidden_size", "intermediate_size"):
            if self.weights != "fp8" and (size := getattr(self, name)) % 32:
                raise KgenError(f"{name}: {self.weights} needs a multiple of 32, got {size}")
        if any(n % self.scale_rows for n, _ in self.shapes.values()):
            raise KgenError("scale_rows: needs to divide hidden_size and twice intermediate_size")

    def _check_form(self) -> None:
        chosen = fields.without_defaults(self)
        for name in ("renormalize", "shared_expert"):
            if name in chosen and self.is_routed:
                raise KgenError(f"{name}: is not for routing = given")
        if "limit" in chosen and self.activation != "clamped_swiglu":
            raise KgenError("limit: needs activation = clamped_swiglu")
        if "layout" in chosen and not self.is_gated:
            raise KgenError("layout: is not for activation = relu2, which has no gate")
        if self.act_order and ("layout" in chosen or self.bias or not self.is_gated):
            raise KgenError("act_order: needs a gate above its up projection, and no bias")
        if self.layout == "transposed" and self.weights != "plain":
            raise KgenError("layout: transposed needs plain weights")

    @property
    def is_routed(self) -> bool:
        """Before the call."""
        return self.routing == "given"

    @property
    def is_gated(self) -> bool:
        return self.activation != "relu2"

    @cached_property
    def scheme(self) -> Scheme | None:
        """That of gate_up."""
        if self.weights == "plain":
            return None
        form = (self.group_size, self.scale_rows, self.zero_points, self.act_order)
        return Scheme(self.weights, *form)

    def scheme_of(self, projection: str) -> Scheme | None:
        if self.scheme is None or projection == "gate_up":
            return self.scheme
        return replace(self.scheme, group_size=self.down_group_size, act_order=False)

    @property
    def factors(self) -> list[str]:
        """What comes with each quantized weight."""
        row_scales = ["row_scales"] * bool(self.scheme and self.scheme.has_row_scales)
        return ["scales"] * bool(self.scheme) + ["zeros"] * self.zero_points + row_scales

    @property
    def shapes(self) -> dict[str, tuple[int, int]]:
        """Of one expert's weights."""
        hidden, inner = self.hidden_size, self.intermediate_size
        return {"gate_up": ((1 + self.is_gated) * inner, hidden), "down": (hidden, inner)}

    @property
    def vector(self) -> int:
        """The columns in 16 bytes of a weight, or in 32 of float32."""
        return 128 // self.scheme.bits if self.scheme else 8

    @property
    def gemv_tokens(self) -> int:
        """Up to here, tokens seldom meet in an expert, so each reads its own."""
        if self.layout == "transposed":  # a GEMV reads along the rows
            return 0
        return min(max(self.experts // (2 * self.top_k), 1), 4)

    def tokens_for(self, rows: int) -> int:
        """How many give the average expert this many rows."""
        return rows * self.experts // self.top_k

    @cached_property
    def signature(self) -> Signature:
        sizes = {
            "HIDDEN": self.hidden_size,
            "INTERMEDIATE": self.intermediate_size,
            "GATE_UP": self.shapes["gate_up"][0],
            "EXPERTS": self.experts,
        }
        token, logits = Tensor("... HIDDEN", self.dtype), "EXPERTS" + "+1" * self.shared_expert
        routing = {"logits": Tensor(f"... {logits}", self.dtype)}
        if self.is_routed:
            sizes["TOP_K"] = self.top_k
            chosen = Tensor("... TOP_K", Storage.INT32, role="index", indexes="EXPERTS")
            routing = {"experts": chosen, "scores": Tensor("... TOP_K", DType.FLOAT32)}
        arguments = {
            "x": Tensor("... HIDDEN", self.dtype, strided=True),
            **routing,
            **self._weight("gate_up", "GATE_UP", "HIDDEN", sizes),
            **self._weight("down", "HIDDEN", "INTERMEDIATE", sizes),
            **({"shared": token} if self.shared_expert else {}),
            "residual": Tensor("... HIDDEN", self.dtype, optional=True, omittable=True),
        }
        return Signature(
            doc="Return each token's weighted sum over its experts.",
            arguments=arguments,
            results={"y": token},
            sizes=sizes,
            launcher="_mix",
        )

    def _weight(self, name: str, n: str, k: str, sizes: dict[str, int]) -> dict[str, Tensor]:
        """The tensors of one projection. It adds the axes of any scales to `sizes`."""
        axes = f"EXPERTS {k} {n}" if self.layout == "transposed" else f"EXPERTS {n} {k}"
        tensors = {name: Tensor(axes, formats.STORAGE.get(self.weights, self.dtype))}
        bias = {f"{name}_bias": Tensor(f"EXPERTS {n}", self.dtype)} if self.bias else {}
        if (scheme := self.scheme_of(name)) is None:
            return tensors | bias
        blocks, groups = f"{n}_BLOCKS" if self.scale_rows > 1 else n, f"{k}_GROUPS"
        sizes[blocks], sizes[groups] = scheme.scales_shape(sizes[n], sizes[k])
        factors = {
            "scales": Tensor(
                f"EXPERTS {blocks} {groups}", formats.scale_dtypes(scheme, self.dtype)
            ),
            "zeros": Tensor(f"EXPERTS {blocks} {groups}", self.dtype),
            "row_scales": Tensor(f"EXPERTS {n} 1", DType.FLOAT32),
        }
        tensors |= {f"{name}_{each}": factors[each] for each in self.factors} | bias
        if scheme.act_order:
            axes = f"EXPERTS 1 {k} | EXPERTS 2 {k}"  # a gate and its up share one, or not
            tensors["order"] = Tensor(axes, Storage.INT32, role="index", indexes=k)
        return tensors
