"""The kernels of a decoder, from its sizes. `kgen init` writes what `patch` will ask for."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from .architectures import Architecture
from .quantized import stacking
from .quantized.packing import Packing

Entry = dict[str, Any]  # as in a manifest, but for its dtype

# By the name in a config, each with the GEMM's name for it.
ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


@dataclass(frozen=True, kw_only=True)
class Experts:
    """Those that a router chooses among."""

    hidden: int
    intermediate: int
    count: int
    top_k: int
    renormalize: bool
    shared: bool  # there is one more, which has the sizes and the kernels of an MLP
    packing: Packing | None = None  # of gate_up
    down_group_size: int | None = None  # if it is another

    def packed_as(self, packings: tuple[Packing, Packing] | None) -> "Experts":
        """Given those of gate_up and of down."""
        if packings is None:
            return self
        gate_up, down = packings
        size = None if down.group_size == gate_up.group_size else down.group_size
        return replace(self, packing=gate_up, down_group_size=size)

    def kernels(self) -> dict[str, Entry]:
        sizes = {"hidden_size": self.hidden, "intermediate_size": self.intermediate}
        entry = {"family": "moe", **sizes, "experts": self.count, "top_k": self.top_k}
        flags = {"renormalize": self.renormalize, "shared_expert": self.shared}
        entry |= {name: True for name, is_set in flags.items() if is_set}
        if self.packing:
            entry |= replace(self.packing, fp8_activations=False).parameters
        if self.down_group_size is not None:
            entry["down_group_size"] = self.down_group_size
        return {"router": _gemm(self.count + self.shared, self.hidden, False), "experts": entry}


def stacked_packings(stored: Mapping[str, Packing | None]) -> tuple[Packing, Packing] | None:
    """Those of gate_up and of down that hold every expert's weights exactly, unless all are plain.

    `stored` has each expert's gate, up and down projection in turn, by their paths.
    """
    kinds = {
        "plain" if each is None else "integers" if each.is_integer else "FP8": path
        for path, each in reversed(list(stored.items()))
    }
    if len(kinds) > 1:
        found = " and ".join(f"{path} is {kind}" for kind, path in kinds.items())
        raise ValueError(f"a layer's experts are not all quantized alike: {found}")
    if not (packings := [each for each in stored.values() if each]):
        return None
    common = Packing(
        max(packings, key=lambda each: each.bits).weights,
        group_size=0,
        scale_rows=min(each.scale_rows for each in packings),
        zero_points=any(each.zero_points for each in packings),
        fp8_activations=all(each.fp8_activations for each in packings),
    )
    gates_and_ups, downs = packings[0::3] + packings[1::3], packings[2::3]
    # Down needs no order, since the rows of gate_up can be put in its order instead.
    is_ordered = any(each.act_order for each in gates_and_ups)
    return (
        replace(common, group_size=_smallest_group(gates_and_ups), act_order=is_ordered),
        replace(common, group_size=_smallest_group(downs)),
    )


def _smallest_group(packings: Iterable[Packing]) -> int:
    return min((each.group_size for each in packings if each.group_size), default=0)


@dataclass(frozen=True, kw_only=True)
class Layer:
    """One decoder layer, whose weights `ranks` GPUs share as transformers shards them."""

    architecture: Architecture
    hidden: int
    intermediate: int  # of its MLP or its shared expert, or else 0
    heads: int
    kv_heads: int
    head_dim: int
    rotary_dim: int
    eps: float
    activation: str
    qkv_bias: bool
    o_bias: bool
    mlp_bias: bool
    residual_multiplier: float = 1.0
    ranks: int = 1
    experts: Experts | None = None
    # Of qkv, o, gate_up and down, those that have a packed weight.
    packed: Mapping[str, stacking.Weights] = field(default_factory=dict)

    @property
    def gathers_qkv(self) -> bool:
        """Each GPU then has every head, since a shard cuts across them or a norm spans them."""
        architecture = self.architecture
        return self.ranks > 1 and (len(architecture.qkv) == 1 or architecture.norms_span_heads)

    @property
    def gathers_gate_up(self) -> bool:
        return self.ranks > 1 and len(self.architecture.gate_up) == 1

    @property
    def local_heads(self) -> tuple[int, int]:
        """Of the queries and of the keys. With more GPUs than key heads, each has a copy of one."""
        ranks = 1 if self.gathers_qkv else self.ranks
        return self.heads // ranks, max(self.kv_heads // ranks, 1)

    def block_kernels(self) -> dict[str, Entry]:
        """All of a layer but its attention."""
        kernels = self.packed_as(self.dense_kernels())
        if self.passes_on_fp8:
            ends = {"gate_up": {"fp8_output": True}, "down": {"fp8_input": True}}
            for role, end in ends.items():
                kernels[f"fp8_{role}"] = kernels[role] | end
                del kernels[f"fp8_{role}"]["early_loads"]
        return kernels

    def packed_as(self, dense: dict[str, Entry]) -> dict[str, Entry]:
        """These kernels, with their GEMMs made to read this layer's weights."""
        kernels: dict[str, Entry] = {}
        for role, entry in dense.items():
            stack = role.removeprefix("shared_")
            if stack in self.packed:
                kernels |= self.packed[stack].entries(role, entry, self.rows(stack))
            else:
                kernels[role] = entry
        return kernels

    @property
    def passes_on_fp8(self) -> bool:
        """Whether the gating can round its result for the down projection."""
        depths = {"gate_up": self.hidden, "down": self.intermediate}
        if self.experts or "gate_up" in self.apart or not depths.keys() <= self.packed.keys():
            return False
        packings = ((self.packed[stack].packings[0], k) for stack, k in depths.items())
        return all(packing and packing.suits_fp8_cores(k) for packing, k in packings)

    def rows(self, stack: str) -> tuple[int, ...]:
        """Of each whole weight in qkv, o, gate_up or down."""
        if stack == "qkv":
            rows = [self.heads * self.head_dim, *[self.kv_heads * self.head_dim] * 2]
        else:
            rows = [self.intermediate] * 2 if stack == "gate_up" else [self.hidden]
        is_one = stack in ("qkv", "gate_up") and len(getattr(self.architecture, stack)) == 1
        return (sum(rows),) if is_one else tuple(rows)

    @property
    def apart(self) -> tuple[str, ...]:
        """Of qkv and gate_up, those whose projections each take a launch of their own."""
        return tuple(
            stack
            for stack, weights in self.packed.items()
            if not weights.share_a_launch(self.rows(stack), gated=stack == "gate_up")
        )

    def dense_kernels(self) -> dict[str, Entry]:
        """`block_kernels`, were no projection packed."""
        norms, heads, kv_heads = self.architecture.norms, *self.local_heads
        qkv = (heads + 2 * kv_heads) * self.head_dim // (self.ranks if self.gathers_qkv else 1)
        queries, inner = self.heads * self.head_dim // self.ranks, self.intermediate // self.ranks
        gating = {} if self.gathers_gate_up else {"epilogue": f"{self.activation}_mul"}
        kernels = {
            "qkv": self._opening(qkv, self.qkv_bias, norms.before_attention),
            "o": self._closing(queries, self.o_bias, norms.after_attention),
        }
        if self.experts is None:
            kernels["gate_up"] = self._opening(2 * inner, self.mlp_bias, norms.before_mlp) | gating
            kernels["down"] = self._closing(inner, self.mlp_bias, norms.after_mlp)
        elif self.experts.shared:
            kernels["shared_gate_up"] = self._opening(2 * inner, self.mlp_bias, None) | gating
            kernels["shared_down"] = self._closing(inner, self.mlp_bias, None, adds=False)
        if self.experts is not None:
            # A router's choice can turn on the last bit, so this norm rounds as transformers' does.
            norm = {"family": "rmsnorm", "hidden_size": self.hidden, "eps": self.eps}
            kernels["mlp_norm"] = norm | self.architecture.norm_parameters
            kernels |= self.experts.kernels()
        if norms.after_attention or norms.after_mlp:
            norm = {"family": "rmsnorm", "hidden_size": self.hidden, "eps": self.eps}
            kernels["norm"] = norm | self._offset | {"epilogue": "add"}
        return kernels

    def rope_kernel(self) -> Entry:
        architecture, (heads, kv_heads) = self.architecture, self.local_heads
        entry = {"family": "rope", "heads": heads, "kv_heads": kv_heads, "head_dim": self.head_dim}
        entry["rope"] = architecture.rope
        if self.rotary_dim != self.head_dim:
            entry["rotary_dim"] = self.rotary_dim
        if architecture.head_norms:
            scope = "all" if architecture.norms_span_heads else "head"
            entry |= {"qk_norm": scope, "eps": self.eps, **self._offset}
        return entry

    def step_kernels(self, vocabulary: int, head: Packing | None = None) -> dict[str, Entry]:
        """What `generate` adds to the layers' own."""
        dense_head = self._opening(-(-vocabulary // self.ranks), bias=False, norm="norm")
        attention = self.rope_kernel() | {"family": "decode_attention", "append": True}
        scales = {"query_scales": True} if self.architecture.query_scales else {}
        return {
            "rope": self.rope_kernel(),
            "attention": attention | scales | {"early_loads": True},
            "head": stacking.packed(dense_head, head),
            "sampling": {"family": "sampling", "vocab_size": vocabulary},
        }

    @property
    def _offset(self) -> Entry:
        return {"weight_offset": 1} if self.architecture.gemma_style else {}

    def _opening(self, n: int, bias: bool, norm: str | None) -> Entry:
        prologue = {"prologue": "rmsnorm", "eps": self.eps, **self._offset} if norm else {}
        return _gemm(n, self.hidden, bias) | prologue

    def _closing(self, k: int, bias: bool, norm: str | None, adds: bool = True) -> Entry:
        """A partial sum gets neither the bias nor the residual."""
        entry = _gemm(self.hidden, k, bias and self.ranks == 1)
        if adds and self.ranks == 1 and norm is None:
            multiplier = self.residual_multiplier
            entry |= {"epilogue": "add"} | ({} if multiplier == 1 else {"alpha": multiplier})
        return entry


def _gemm(n: int, k: int, bias: bool) -> Entry:
    return {
        "family": "gemm",
        "n": n,
        "k": k,
        **({"bias": True} if bias else {}),
        "early_loads": True,
    }
