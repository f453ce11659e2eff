"""A gated MLP, and a router with its experts."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..architectures import Architecture
from ..kernels import Kernels
from ..quantized.experts import PackedExperts
from . import comparison, copies
from .copies import HIDDEN, INTERMEDIATE

_ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": lambda x: x * x.sigmoid(),
    "gelu": lambda x: x * torch.special.ndtr(x),
    "gelu_tanh": lambda x: x * (1.5957691216057308 * (x + 0.044715 * x**3)).sigmoid(),
}


def require_mlp(mlp: Any, kernels: Kernels, architecture: Architecture, activation: str) -> None:
    def probe() -> None:
        names, act = architecture.gate_up, architecture.activation
        opening = {n: copies.Linear(HIDDEN, 2 * INTERMEDIATE // len(names)) for n in names}
        others = {"down_proj": copies.Linear(INTERMEDIATE, HIDDEN)}
        twin = copies.small(
            mlp, opening | others | {act: _activation(getattr(mlp, act), activation)}
        )
        for gain, training in comparison.TRIALS:
            x = copies.rows(gain)
            gate, up = torch.cat([linear(x) for linear in opening.values()], -1).chunk(2, -1)
            expected = twin.down_proj(_ACTIVATIONS[activation](gate) * up)
            comparison.require_close("its result", copies.in_mode(twin, training)(x), expected)

    comparison.require(mlp, probe, kernels)


def require_experts(mlp: Any, kernels: Kernels) -> None:
    """A shared expert is an MLP, with a probe of its own."""

    def probe() -> None:
        count = mlp.gate.weight.shape[0]
        weights = {
            "gate_up_proj": copies.random(count, 2 * INTERMEDIATE, HIDDEN),
            "down_proj": copies.random(count, HIDDEN, INTERMEDIATE),
        }
        children = {
            "gate": copies.small(mlp.gate, weights={"weight": copies.random(count, HIDDEN)})
        }
        if "shared_expert_gate" in mlp._modules:
            children["shared_expert_gate"] = copies.Linear(HIDDEN, 1)
        act = {"act_fn": _activation(mlp.experts.act_fn, "silu")}
        # grouped_mm takes no float64, and shares its gating with batched_mm.
        for name in ("eager", "batched_mm"):
            experts = _Experts(**weights)  # kgen's own packed experts do not age
            if type(mlp.experts) is not PackedExperts:
                experts = copies.small(mlp.experts, act, weights, _experts_implementation=name)
            twin = copies.small(mlp, children | {"experts": experts})
            for gain, training in comparison.TRIALS:
                x = copies.rows(gain)
                expected = _mixture(twin, _Experts(**weights), x)
                comparison.require_close("its result", copies.in_mode(twin, training)(x), expected)

    comparison.require(mlp, probe, kernels)


def _activation(module: Any, name: str) -> Any:
    """Its copy. Within an MLP, GELU would be too near to its approximation to tell them apart."""
    twin, x = copies.small(module), torch.linspace(-3, 3, 16, dtype=torch.float64)[:, None]
    comparison.require_close("its activation", twin(x.clone()), _ACTIVATIONS[name](x))
    return twin


def _mixture(mlp: Any, experts: "_Experts", x: torch.Tensor) -> torch.Tensor:
    rows = x.flatten(0, 1)
    scores, chosen = (rows @ mlp.gate.weight.T).softmax(-1).topk(mlp.gate.top_k)
    if getattr(mlp.gate, "norm_topk_prob", True):
        scores = scores / scores.sum(-1, keepdim=True)
    result: torch.Tensor = experts(rows, chosen, scores)
    if "shared_expert_gate" in mlp._modules:
        result = result + mlp.shared_expert_gate(rows).sigmoid() * mlp.shared_expert(rows)
    return result.view(x.shape)


class _Experts(nn.Module):
    def __init__(self, gate_up_proj: torch.Tensor, down_proj: torch.Tensor) -> None:
        super().__init__()
        self._gate_up, self._down = gate_up_proj, down_proj

    def forward(self, x: torch.Tensor, chosen: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        gate, up = (self._gate_up[chosen] @ x[:, None, :, None]).chunk(2, -2)
        results = self._down[chosen] @ (_ACTIVATIONS["silu"](gate) * up)
        return (results[..., 0] * scores[..., None]).sum(1)
