"""transformers' sparse MLP, but for any shared expert: its router, its experts and their sizes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn

from . import guard, plan
from .architectures import Architecture, identify
from .guard import UnsupportedError
from .kernels import Launch
from .quantized.experts import OrderedGateUp, PackedExperts
from .quantized.modules import PackedWeight
from .quantized.packing import Packing

# They all compute the same.
_IMPLEMENTATIONS = (None, "auto", "eager", "grouped_mm", "batched_mm")
_USUAL_FORM = {
    "has_gate": True,
    "is_concatenated": True,
    "is_transposed": False,
    "has_bias": False,
    "has_post_expert_norm": False,
    "_is_expert_parallel": False,
}


class Mixture(NamedTuple):
    """Its weights, looked up once for a call."""

    routers: list[torch.Tensor]  # the experts', and then the gate of any shared expert
    experts: list[torch.Tensor]  # as the kernel takes them
    plain: list[torch.Tensor]  # those of both that must be in the activations' dtype
    packed: list[torch.Tensor]  # and the others

    def run(self, launch: Launch, x: torch.Tensor, *addends: torch.Tensor) -> torch.Tensor:
        """`addends` are any shared expert's output, and then any residual."""
        logits = launch("router", x, self.routers if len(self.routers) > 1 else self.routers[0])
        return launch("experts", x, logits, *self.experts, *addends)


def is_sparse(mlp: Any) -> bool:
    return identify(mlp)[1] == "SparseMoeBlock"


def find(mlp: Any) -> Mixture:
    modules = mlp._modules
    names = [name for name in ("gate", "shared_expert_gate") if name in modules]
    routers, experts = [guard.parameter(modules[n], "weight") for n in names], modules["experts"]
    if type(experts) is not PackedExperts:
        weights = [guard.parameter(experts, name) for name in ("gate_up_proj", "down_proj")]
        return Mixture(routers, weights, routers + weights, [])
    halves = (experts.gate_up, experts.down)
    stored = (t for each in halves for t in (each.packed, each.scales, each.zeros, each.order))
    operands = [t for t in stored if t is not None]
    zeros = [each.zeros for each in halves if each.zeros is not None]
    return Mixture(routers, operands, routers + zeros, operands)


def objection(mlp: Any) -> str | None:
    """Why the kernels would not give what its forward gives now."""
    if mlp.training and getattr(mlp, "jitter_noise", 0):
        return "its router's jitter is on"
    config = getattr(mlp._modules["experts"], "config", None)
    name = None if config is None else config._experts_implementation
    return None if name in _IMPLEMENTATIONS else f"its experts are computed by {name}"


def expected_modules(mlp: Any, architecture: Architecture) -> dict[str, Sequence[str]]:
    """With the settings to watch. Outside its shared expert, it must have these and no others."""
    found = {p: m for p, m in mlp.named_modules() if p.split(".")[0] != "shared_expert"}
    roles, kinds = {"": "SparseMoeBlock", "gate": "TopKRouter"}, dict[str, type]()
    if type(found.get("experts")) is PackedExperts:
        is_ordered = type(found.get("experts.gate_up")) is OrderedGateUp
        kinds["experts.gate_up"] = OrderedGateUp if is_ordered else PackedWeight
        kinds["experts.down"] = PackedWeight
    else:
        roles["experts"] = "Experts"
    if architecture.experts and architecture.experts.shared:
        kinds["shared_expert_gate"] = nn.Linear
    if (
        found.keys() != {"experts", "experts.act_fn", *roles, *kinds}
        or any(identify(found[path]) != (architecture, role) for path, role in roles.items())
        or any(type(found[path]) is not kind for path, kind in kinds.items())
        or any(getattr(mlp.experts, name, usual) != usual for name, usual in _USUAL_FORM.items())
        or getattr(found.get("shared_expert_gate"), "bias", None) is not None
    ):
        raise UnsupportedError(f"its modules are not just those of {type(mlp).__name__}")
    watched = ("top_k", "norm_topk_prob", "packing", *_USUAL_FORM)
    return {path: [n for n in watched if hasattr(each, n)] for path, each in found.items()}


def measure(mlp: Any, activation: str | None) -> plan.Experts:
    """`activation` is that of its experts."""
    found, experts, packings = find(mlp), mlp.experts, None
    guard.require_plain([*found.plain, *found.packed])
    if activation != "silu":
        raise UnsupportedError("no kernel has its experts' activation")
    if type(experts) is PackedExperts:
        halves, packings = (experts.gate_up, experts.down), _packings(experts)
        shapes = [(*each.packed.shape[:-1], each.in_features) for each in halves]
    else:
        shapes = [tuple(weight.shape) for weight in found.experts]
    (count, hidden), inner = found.routers[0].shape, shapes[1][-1]
    if shapes != [(count, 2 * inner, hidden), (count, hidden, inner)] or any(
        gate.shape != (1, hidden) for gate in found.routers[1:]
    ):
        raise UnsupportedError("its router and its experts do not fit together in size")
    return plan.Experts(
        hidden=hidden,
        intermediate=inner,
        count=count,
        top_k=mlp.gate.top_k,
        renormalize=bool(getattr(mlp.gate, "norm_topk_prob", True)),  # Mixtral always does
        shared=len(found.routers) > 1,
    ).packed_as(packings)


def _packings(experts: PackedExperts) -> tuple[Packing, Packing]:
    gate_up, down = experts.gate_up.packing, experts.down.packing
    if down.act_order or gate_up.act_order != (type(experts.gate_up) is OrderedGateUp):
        raise UnsupportedError("its experts' activation orders are not as `load` arranges them")
    if replace(gate_up, group_size=down.group_size, act_order=False) != down:
        raise UnsupportedError("its experts' projections differ in more than their group size")
    return gate_up, down
