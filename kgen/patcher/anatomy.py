"""A live decoder layer as its architecture's description sees it: its parts and its sizes."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from . import guard, linears, mixture, plan, shards
from .architectures import Architecture, identify
from .guard import UnsupportedError

_ACTIVATIONS = {
    "torch.nn.modules.activation.SiLU": "silu",
    "transformers.activations.SiLUActivation": "silu",
    "transformers.activations.GELUActivation": "gelu",
    "transformers.activations.GELUTanh": "gelu_tanh",
    "transformers.activations.NewGELUActivation": "gelu_tanh",
}
_ATTENTION_SETTINGS = ("head_dim", "scaling", "layer_idx", "use_rope", "attn_logit_softcapping")


class Branch(NamedTuple):
    """Attention or the MLP, with what surrounds it."""

    norm_before: list[torch.Tensor]  # its weight, if there is one
    opening: list[Any]  # the projections of its input
    closing: Any
    norm_after: list[torch.Tensor]
    opening_operands: list[list[Any]]  # of each launch: its weights on this GPU, and any biases
    closing_operands: list[Any]


class Parts(NamedTuple):
    """Of one layer, looked up once for a call, since that takes longer than a small kernel."""

    layer: Any
    attention: Branch
    mlp: Branch  # of a sparse layer, with its shared expert or else with no projections
    head_norms: list[torch.Tensor]
    experts: mixture.Mixture | None
    tensors: list[torch.Tensor]  # all of the above that must be in the activations' dtype
    packed: list[torch.Tensor]  # and the others


def activation_of(module: nn.Module) -> str | None:
    return _ACTIVATIONS.get(f"{type(module).__module__}.{type(module).__name__}")


def find(layer: Any, architecture: Architecture, apart: Sequence[str]) -> Parts:
    """`apart` is as in `plan.Layer`."""
    modules = layer._modules
    attention, mlp = modules["self_attn"]._modules, modules["mlp"]._modules
    experts = mixture.find(modules["mlp"]) if architecture.experts and "experts" in mlp else None
    if experts is not None:
        mlp = mlp["shared_expert"]._modules if "shared_expert" in mlp else None
    norms = [
        [guard.parameter(modules[name], "weight")] if name else [] for name in architecture.norms
    ]
    names = ("q_norm", "k_norm") if architecture.head_norms else ()
    head_norms = [guard.parameter(attention[name], "weight") for name in names]
    tensors = [*norms[0], *norms[1], *norms[2], *norms[3], *head_norms]
    qkv = [attention[name] for name in architecture.qkv]
    gate_up, down = (
        ([mlp[n] for n in architecture.gate_up], mlp["down_proj"]) if mlp else ([], None)
    )
    packed: list[torch.Tensor] = []
    branches = []
    for stack, before, opening, closing, after in (
        ("qkv", norms[0], qkv, attention["o_proj"], norms[1]),
        ("gate_up", norms[2], gate_up, down, norms[3]),
    ):
        launches = [[each] for each in opening] if stack in apart or not opening else [opening]
        first = [linears.operands(each, tensors, packed) for each in launches]
        last = linears.operands([closing], tensors, packed) if opening else []
        branches.append(Branch(before, opening, closing, after, first, last))
    if experts is not None:
        tensors, packed = tensors + experts.plain, packed + experts.packed
    return Parts(layer, branches[0], branches[1], head_norms, experts, tensors, packed)


def expected_modules(layer: Any, architecture: Architecture) -> dict[str, Sequence[str]]:
    """With the settings to watch. The layer must have these, and no others."""
    head_norms = ("self_attn.q_norm", "self_attn.k_norm") if architecture.head_norms else ()
    norms = [*filter(None, architecture.norms), *head_norms]
    projections = [f"self_attn.{name}" for name in (*architecture.qkv, "o_proj")]
    roles = {"self_attn": "Attention", **dict.fromkeys(norms, "RMSNorm")}
    sparse: dict[str, Sequence[str]] = {}
    if mixture.is_sparse(layer.mlp):
        within = mixture.expected_modules(layer.mlp, architecture)
        sparse = {f"mlp.{path}".removesuffix("."): names for path, names in within.items()}
    activations = []
    if mlp := _dense_mlp(layer, architecture):
        projections += [f"{mlp}.{name}" for name in (*architecture.gate_up, "down_proj")]
        roles[mlp], activations = "MLP", [f"{mlp}.{architecture.activation}"]
    found = dict(layer.named_modules())
    if (
        found.keys() != {"", *activations, *roles, *projections, *architecture.dropouts, *sparse}
        or any(identify(found[path]) != (architecture, role) for path, role in roles.items())
        or not all(linears.is_linear(found[path]) for path in projections)
        or any(type(found[path]) is not nn.Dropout for path in architecture.dropouts)
    ):
        raise UnsupportedError(f"its modules are not just those of {type(layer).__name__}")
    return {
        **{path: linears.settings(module) for path, module in found.items()},
        **sparse,
        "": ["residual_multiplier"] * architecture.multipliers,
        "self_attn": [name for name in _ATTENTION_SETTINGS if hasattr(layer.self_attn, name)],
        **dict.fromkeys(norms, (architecture.eps_name,)),
    }


def _dense_mlp(layer: Any, architecture: Architecture) -> str | None:
    """The path of the MLP that every token takes, if there is one."""
    if architecture.experts is None or not mixture.is_sparse(layer.mlp):
        return "mlp"
    return "mlp.shared_expert" if architecture.experts.shared else None


def measure(parts: Parts, architecture: Architecture) -> plan.Layer:
    layer, attention, mlp = parts.layer, parts.attention, parts.mlp
    norms = (m for m in layer.modules() if identify(m)[1] == "RMSNorm")
    epsilons = {getattr(norm, architecture.eps_name) for norm in norms}
    owner = layer.get_submodule(_dense_mlp(layer, architecture) or "mlp.experts")
    activation, experts = activation_of(getattr(owner, architecture.activation)), None
    if parts.experts is not None:
        experts = mixture.measure(layer.mlp, activation_of(layer.mlp.experts.act_fn))
        if shards.ranks(attention.closing) > 1:
            raise UnsupportedError("it has experts, and its weights are sharded")
    if len(epsilons) > 1 or activation is None:
        raise UnsupportedError("its norms differ in eps, or no kernel has its activation")
    head_dim = layer.self_attn.head_dim
    hidden, queries = linears.shape(attention.closing)
    keys = (sum(linears.shape(linear)[0] for linear in attention.opening) - queries) // 2
    return plan.Layer(
        architecture=architecture,
        hidden=hidden,
        intermediate=linears.shape(mlp.closing)[1] if mlp.opening else 0,
        heads=queries // head_dim,
        kv_heads=keys // head_dim,
        head_dim=head_dim,
        rotary_dim=rotary_dim(layer, architecture),
        eps=epsilons.pop(),
        activation=activation,
        qkv_bias=attention.opening[0].bias is not None,
        o_bias=attention.closing.bias is not None,
        mlp_bias=bool(mlp.opening) and mlp.closing.bias is not None,
        residual_multiplier=layer.residual_multiplier if architecture.multipliers else 1.0,
        ranks=shards.ranks(attention.closing),
        experts=experts,
        packed={
            name: linears.weights(stack)
            for name, stack in _stacks(parts).items()
            if any(map(linears.packing, stack))
        },
    )


def rotary_dim(layer: Any, architecture: Architecture) -> int:
    """Each rope_type makes its own use of partial_rotary_factor, so transformers is asked."""
    if not architecture.partial_rope:
        return int(layer.self_attn.head_dim)
    modeling = sys.modules[type(layer).__module__]
    with torch.device("cpu"):
        rotary = getattr(modeling, f"{architecture.class_prefix}RotaryEmbedding")
        return 2 * len(rotary(layer.self_attn.config).inv_freq)


def _stacks(parts: Parts) -> dict[str, list[Any]]:
    attention, mlp = parts.attention, parts.mlp
    stacks = {"qkv": attention.opening, "o": [attention.closing]}
    return stacks | ({"gate_up": mlp.opening, "down": [mlp.closing]} if mlp.opening else {})


def require_styles(parts: Parts, sizes: plan.Layer) -> None:
    gathers = (sizes.gathers_qkv, sizes.gathers_gate_up)
    for branch, is_whole in zip((parts.attention, parts.mlp), gathers, strict=True):
        for linear in (*branch.opening, branch.closing):
            shards.require_style(linear, sizes.ranks, linear is not branch.closing, is_whole)


def require_shapes(parts: Parts, sizes: plan.Layer) -> None:
    stacks, entries = _stacks(parts), sizes.dense_kernels().values()
    for (name, stack), entry in zip(stacks.items(), entries, strict=False):
        shapes = [linears.local_shape(linear) for linear in stack]
        has_bias = sizes.mlp_bias if name == "gate_up" else stack[0].bias is not None
        if (
            (sum(shape[0] for shape in shapes), {shape[1:] for shape in shapes})
            != (entry["n"], {(entry["k"],)})
            or len(set(shapes[-2:])) > 1
            or any((linear.bias is not None) != has_bias for linear in stack)
        ):
            raise UnsupportedError("its projections do not fit together in size or in biases")
