"""A mixture of experts: its router, its experts and any shared expert."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from .. import probes
from ..clamped import CLAMPED_ALPHA, clamped_swiglu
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
_FLAGS = ("has_gate", "is_concatenated", "is_transposed", "has_bias")
_UNSERVED = ("has_post_expert_norm", "_is_expert_parallel")
SETTINGS = (*_FLAGS, *_UNSERVED, "limit", "alpha")


class Router(Linear):
    """It takes the softmax of a product, and then the largest few."""

    def bind(self, binder: Binder) -> None:
        super().bind(binder)
        binder.claim("top_k", "norm_topk_prob", weights=self.names)


class Experts(Part):
    """The weights of them all, in two stacks. Any other format is a subclass of this plain one."""

    def bind(self, binder: Binder) -> None:
        module, self.form = binder.module, read_form(binder)
        self._stacks = ["gate_up_proj" if module.has_gate else "up_proj", "down_proj"]
        is_transposed = self.form.get("layout") == "transposed"
        stacks = (tensor(module, name) for name in self._stacks)
        self.shapes = [tuple((each.mT if is_transposed else each).shape) for each in stacks]
        self._names = [
            s + end for s in self._stacks for end in ["", "_bias"][: 1 + module.has_bias]
        ]
        self.parameters = dict(self.form)
        binder.claim(*SETTINGS, weights=self._names)

    def entry(self, count: int, hidden: int, top_k: int) -> Entry:
        """Of its kernel, after a router of these sizes."""
        inner, rows = self.shapes[1][-1], 1 + (self.form.get("activation") != "relu2")
        if self.shapes != [(count, rows * inner, hidden), (count, hidden, inner)]:
            raise UnsupportedError("its router and its experts do not fit together in size")
        sizes = {"hidden_size": hidden, "intermediate_size": inner, "experts": count}
        return {"family": "moe", **sizes, "top_k": top_k}

    def operands(self, module: Any) -> list[torch.Tensor]:
        return [tensor(module, name) for name in self._names]

    def idle_bytes(self, module: Any, top_k: int, tokens: int) -> float:
        stacks = sum(stack.nbytes for stack in self.operands(module))
        return float(stacks * (1 - top_k / self.shapes[0][0]) ** tokens)

    def probe(self, module: Any) -> None:
        formula, given = Formula(3, self.form), dict[str, Any](num_experts=3)
        for name, (weight, bias) in zip(self._stacks, formula.projections, strict=True):
            given |= {name: weight.mT if module.is_transposed else weight, f"{name}_bias": bias}
        given |= {name: probes.small(each) for name, each in module._modules.items()}
        # grouped_mm takes no float64, and shares its gating with batched_mm.
        for name in ("eager", "batched_mm"):
            twin = probes.small(module, **given, _experts_implementation=name)
            for x, _ in probes.trials(twin):
                scores, chosen = probes.random(len(x := x.flatten(0, 1)), 3).topk(2)
                probes.require_close(
                    "its result", twin(x, chosen, scores), formula(x, chosen, scores)
                )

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
        (count, *others), self.hidden = self._router.widths, self._router.k
        if others != [1] * self.shared:
            raise UnsupportedError("its shared expert has more than one gate")
        entry = self._experts.entry(count, self.hidden, gate.top_k)
        entry |= {"renormalize": True} if _renormalizes(gate) else {}
        entry |= {"shared_expert": True} if self.shared else {}
        self._kernel = binder["experts"].kernel(**entry, **self._experts.parameters)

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
        return self._experts.idle_bytes(mlp.experts, mlp.gate.top_k, tokens)

    def fallback_reason(self, mlp: Any) -> str | None:
        is_on = mlp.training and getattr(mlp, "jitter_noise", 0)
        return "its router's jitter is on" if is_on else None

    def probe(self, mlp: Any) -> None:
        """The experts and a shared one have probes of their own."""
        experts = Formula(count := self._router.widths[0], {})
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

        twin = probes.small(mlp, **children, experts=experts)
        probes.compare(twin, formula)


class Formula(nn.Module):
    """What the kernel makes of the chosen experts, with small random weights."""

    def __init__(self, count: int, form: Entry) -> None:
        super().__init__()
        probes.unseen(self)
        self._form, self._activation = form, form.get("activation", "silu")
        rows = INTERMEDIATE * (1 + (self._activation != "relu2"))
        self.projections = [
            (probes.random(count, n, k), probes.random(count, n) * ("bias" in form))
            for n, k in ((rows, HIDDEN), (HIDDEN, INTERMEDIATE))
        ]

    def forward(self, x: torch.Tensor, chosen: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        (gate_up, first), (down, second) = ((w[chosen], b[chosen]) for w, b in self.projections)
        inner = self._activated((gate_up @ x[:, None, :, None])[..., 0] + first)
        return (((down @ inner[..., None])[..., 0] + second) * scores[..., None]).sum(1)

    def _activated(self, y: torch.Tensor) -> torch.Tensor:
        if self._activation == "relu2":
            return FORMULAS["relu2"](y)
        gate, up = (y[..., ::2], y[..., 1::2]) if "layout" in self._form else y.chunk(2, -1)
        if self._activation == "clamped_swiglu":
            return clamped_swiglu(gate, up, self._form["limit"])
        return FORMULAS[self._activation](gate) * up


def read_form(binder: Binder) -> Entry:
    """The parameters of the kernel that say what a module of experts computes."""
    module, form = binder.module, dict[str, Any]()
    has_gate, is_concatenated, is_transposed, has_bias = (getattr(module, n) for n in _FLAGS)
    if any(getattr(module, name, False) for name in _UNSERVED) or (
        is_concatenated and is_transposed
    ):
        raise UnsupportedError("its experts' weights are in a form that no kernel reads")
    if getattr(module, "alpha", None) == CLAMPED_ALPHA:
        form |= {"activation": "clamped_swiglu", "limit": float(module.limit)}
    elif module.act_fn is not F.silu:
        name = binder["act_fn"].bind(Activation).name
        if name not in (("silu", "gelu_tanh") if has_gate else ("relu2",)):
            raise UnsupportedError("no kernel has its experts' activation")
        form |= {} if name == "silu" else {"activation": name}
    form |= {} if is_concatenated else {"layout": "transposed" if is_transposed else "interleaved"}
    return form | ({"bias": True} if has_bias else {})


def _renormalizes(router: Any) -> bool:
    return bool(getattr(router, "norm_topk_prob", True))  # Mixtral always does
