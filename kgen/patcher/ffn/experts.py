"""A mixture of experts: its router, its experts and any shared expert."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from .. import probes
from ..errors import UnsupportedError
from ..kernels import Entry, Launch
from ..linear import Linear, sharded
from ..linear.projection import Projection
from ..norm import RMSNorm
from ..parts import Binder, Part, tensor
from ..probes import HIDDEN, INTERMEDIATE
from . import FeedForward
from .dense import FORMULAS, Activation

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


class Router(Linear):
    """It takes the softmax of a product, and then the largest few."""

    def bind(self, binder: Binder) -> None:
        super().bind(binder)
        binder.claim("top_k", "norm_topk_prob", weights=self.names)


class Experts(Part):
    """The weights of them all, in two stacks. Any other format is a subclass of this plain one."""

    def bind(self, binder: Binder) -> None:
        module, self._names = binder.module, ["gate_up_proj", "down_proj"]
        if any(getattr(module, name, usual) != usual for name, usual in _USUAL_FORM.items()):
            raise UnsupportedError("its experts' weights are not in the usual form")
        self.shapes = [tuple(tensor(module, name).shape) for name in self._names]
        self.parameters: Entry = {}
        binder.claim(*_USUAL_FORM, weights=self._names)

    def operands(self, module: Any) -> list[torch.Tensor]:
        return [tensor(module, name) for name in self._names]

    def small(self, module: Any, formula: "Formula", implementation: str) -> nn.Module:
        """A copy that has the formula's weights."""
        given = {"gate_up_proj": formula.gate_up, "down_proj": formula.down}
        given |= {"act_fn": probes.small(module.act_fn), "_experts_implementation": implementation}  # type: ignore[dict-item]
        twin: nn.Module = probes.small(module, **given)
        return twin

    def fallback_reason(self, module: Any) -> str | None:
        config = getattr(module, "config", None)
        name = None if config is None else config._experts_implementation
        return None if name in _IMPLEMENTATIONS else f"its experts are computed by {name}"


@dataclass
class Mixture(FeedForward):
    shared: bool = False  # every token also takes `shared_expert`, scaled by a gate of its own

    def bind(self, binder: Binder, norm: RMSNorm | None, alpha: float | None) -> None:
        if alpha not in (None, 1):
            raise UnsupportedError("no kernel scales the sum of its experts")
        # A router's choice can turn on the last bit, so this norm rounds as the module does.
        self._norm = norm and binder.kernel(use="the norm before it", **norm.entry)
        self.bind_routed(binder)
        if self.shared:
            self._shared: Any = binder["shared_expert"].bind(FeedForward, None, None)  # type: ignore[type-abstract]

    def bind_routed(self, binder: Binder) -> None:
        """All but the shared expert, which may then be any module."""
        if sharded.ranks(binder) > 1:
            raise UnsupportedError("the kernels of experts take no shards")
        self._router = Projection(binder, "gate", *["shared_expert_gate"] * self.shared)
        self._experts, gate = binder["experts"].bind(Experts), binder.module.gate
        if binder["experts.act_fn"].bind(Activation).name != "silu":
            raise UnsupportedError("no kernel has its experts' activation")
        (count, *others), self.hidden = self._router.widths, self._router.k
        inner = self._experts.shapes[1][-1]
        shapes = [(count, 2 * inner, self.hidden), (count, self.hidden, inner)]
        if self._experts.shapes != shapes or others != [1] * self.shared:
            raise UnsupportedError("its router and its experts do not fit together in size")
        entry = {"hidden_size": self.hidden, "intermediate_size": inner, "experts": count}
        entry["top_k"] = gate.top_k
        entry |= {"renormalize": True} if _renormalizes(gate) else {}
        entry |= {"shared_expert": True} if self.shared else {}
        self._kernel = binder["experts"].kernel("moe", **entry, **self._experts.parameters)

    def forward(self, launch: Launch, mlp: Any, x: torch.Tensor, norm: Any, residual: Any) -> Any:
        x, addends = launch(self._norm, x, norm) if self._norm else x, []
        if self.shared:
            addends.append(self._shared.forward(launch, mlp.shared_expert, x, None, None))
        return self.routed(launch, mlp, x, *addends, *([] if residual is None else [residual]))

    def routed(self, launch: Launch, mlp: Any, x: torch.Tensor, *addends: torch.Tensor) -> Any:
        """`addends` are any shared expert's output, and then any residual."""
        weights = self._experts.operands(mlp._modules["experts"])
        return launch(self._kernel, x, self._router(launch, mlp, x), *weights, *addends)

    def idle_bytes(self, mlp: Any, tokens: int) -> float:
        stacks = sum(stack.nbytes for stack in self._experts.operands(mlp.experts))
        return float(stacks * (1 - mlp.gate.top_k / len(mlp.gate.weight)) ** tokens)

    def fallback_reason(self, mlp: Any) -> str | None:
        is_on = mlp.training and getattr(mlp, "jitter_noise", 0)
        return "its router's jitter is on" if is_on else None

    def probe(self, mlp: Any) -> None:
        """A shared expert has a probe of its own."""
        experts = Formula(count := self._router.widths[0])
        children = {"gate": probes.small(mlp.gate, weight=probes.random(count, HIDDEN))}
        children |= {"shared_expert_gate": probes.Linear(HIDDEN, 1)} if self.shared else {}

        def formula(x: torch.Tensor) -> Any:
            rows = x.flatten(0, 1)
            scores, chosen = (rows @ twin.gate.weight.T).softmax(-1).topk(twin.gate.top_k)
            scores = scores / scores.sum(-1, keepdim=True) if _renormalizes(twin.gate) else scores
            y = experts(rows, chosen, scores)
            if self.shared:
                y = y + twin.shared_expert_gate(rows).sigmoid() * twin.shared_expert(rows)
            return y.view(x.shape)

        # grouped_mm takes no float64, and shares its gating with batched_mm.
        for name in ("eager", "batched_mm"):
            own = self._experts.small(mlp.experts, experts, name)
            twin = probes.small(mlp, **children, experts=own)
            probes.compare(twin, formula)


class Formula(nn.Module):
    """What the kernel makes of the chosen experts, with small random weights."""

    def __init__(self, count: int) -> None:
        super().__init__()
        probes.unseen(self)
        self.gate_up = probes.random(count, 2 * INTERMEDIATE, HIDDEN)
        self.down = probes.random(count, HIDDEN, INTERMEDIATE)

    def forward(self, x: torch.Tensor, chosen: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        gate, up = (self.gate_up[chosen] @ x[:, None, :, None]).chunk(2, -2)
        results = self.down[chosen] @ (FORMULAS["silu"](gate) * up)
        return (results[..., 0] * scores[..., None]).sum(1)


def _renormalizes(router: Any) -> bool:
    return bool(getattr(router, "norm_topk_prob", True))  # Mixtral always does
