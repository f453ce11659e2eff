"""A mixture of experts whose router has a kernel of its own."""

from dataclasses import dataclass
from typing import Any

import torch

from .. import probes
from ..errors import UnsupportedError
from ..kernels import Launch
from ..linear import sharded
from ..norm import RMSNorm
from ..parts import Binder, tensor
from ..probes import HIDDEN
from . import FeedForward
from .experts import Experts, Formula
from .router import TopKRouter


class RoutedExperts:
    """A binder's experts, given what a router has chosen."""

    def __init__(self, binder: Binder, router: TopKRouter) -> None:
        if sharded.ranks(binder) > 1:
            raise UnsupportedError("the kernels of experts take no shards")
        self._part, self._top_k = binder.bind(Experts), router.top_k
        self.width = self._part.shapes[1][1]
        entry = self._part.entry(router.n, self.width, router.top_k) | self._part.parameters
        self._kernel = binder.kernel(**entry, routing="given")

    def __call__(self, launch: Launch, experts: Any, routed: Any, residual: Any = None) -> Any:
        return launch(self._kernel, *routed, *self._part.operands(experts), residual)

    def dtype(self, experts: Any) -> Any:
        """Of their activations."""
        return (experts._modules.get("down") or tensor(experts, "down_proj")).dtype

    def idle_bytes(self, experts: Any, tokens: int) -> float:
        return self._part.idle_bytes(experts, self._top_k, tokens)


@dataclass
class RoutedMixture(FeedForward):
    """The defaults describe DeepSeek-V3."""

    router: str = "gate"
    shared: str | None = "shared_experts"  # which every token takes
    returns_scores: bool = False  # after its result

    def bind(self, binder: Binder, norm: RMSNorm | None, alpha: float | None) -> None:
        self._router = binder[self.router].bind(TopKRouter)
        self._router.bind_kernel(binder, norm, alpha)
        self._router.claim_bias(binder, "use_expert_bias")
        self._experts, self._shared = RoutedExperts(binder["experts"], self._router), None
        if self.shared:
            self._shared = binder[self.shared].bind(FeedForward, None, alpha)  # type: ignore[type-abstract]

    def forward(self, launch: Launch, mlp: Any, x: torch.Tensor, norm: Any, residual: Any) -> Any:
        """A shared expert comes after the router, so that its weights load during the choice."""
        routed = self.route(launch, mlp, x, norm)
        if self._shared:
            shared = mlp._modules[self.shared]
            residual = self._shared.forward(launch, shared, routed[0], None, residual)
        return self.mix(launch, mlp, routed, residual)

    def route(self, launch: Launch, mlp: Any, x: torch.Tensor, norm: Any) -> Any:
        return self._router.route(launch, mlp, mlp._modules[self.router], x, norm)

    def mix(self, launch: Launch, mlp: Any, routed: Any, residual: Any) -> Any:
        return self._experts(launch, mlp._modules["experts"], routed, residual)

    def idle_bytes(self, mlp: Any, tokens: int) -> float:
        return self._experts.idle_bytes(mlp.experts, tokens)

    def fallback_reason(self, mlp: Any) -> str | None:
        if mlp.training and getattr(mlp, "jitter_noise", 0):
            return "its router's jitter is on"
        own = (tensor(mlp._modules[self.router], "weight"), *self._router.bias_of(mlp))
        usual = self._experts.dtype(mlp._modules["experts"])
        is_mixed = any(each.dtype not in (usual, torch.float32) for each in own)
        return "its router is in another dtype than its experts" if is_mixed else None

    def probe(self, mlp: Any) -> None:
        """Its logits stay small, since scores that saturate would tie."""
        router, experts = self._router, Formula(self._router.n, {})
        gate = probes.small(getattr(mlp, self.router))
        given = self.stand_ins() | {self.router: gate}
        twin = probes.small(mlp, **given, experts=experts, input_size=HIDDEN)
        for x, gain in probes.trials(twin):
            gate._parameters["weight"] = probes.random(router.n, HIDDEN) / (3 * gain)
            logits = torch.nn.functional.linear(x, gate.weight, tensor(gate, "bias")).flatten(0, 1)
            choice = router.formula(logits, *router.bias_of(twin))
            y = self.mix_unfused(twin, x.flatten(0, 1), *choice).view(x.shape)
            y = y + getattr(twin, self.shared)(x) if self.shared else y
            got = twin(x.clone())
            probes.require_close("its result", got[0] if self.returns_scores else got, y)

    def stand_ins(self) -> dict[str, Any]:
        """For the probe: those of its further modules that a Marker cannot stand for."""
        return {}

    def mix_unfused(self, mlp: Any, x: torch.Tensor, *choice: torch.Tensor) -> Any:
        return mlp.experts(x, *choice)
