"""A router with a norm of its own, and a factor for each expert."""

from dataclasses import dataclass
from typing import Any

import torch

from .. import probes
from ..errors import UnsupportedError
from ..ffn.router import TopKRouter
from ..kernels import Launch
from ..linear import Linear
from ..norm import RMSNorm
from ..parts import Binder, tensor
from ..probes import HIDDEN


@dataclass
class GemmaRouter(TopKRouter):
    """It takes the layer's input, and so the kernel gives the experts' norm the same eps."""

    def bind(self, binder: Binder) -> None:
        module, linear = binder.module, binder["proj"].bind(Linear)
        if type(linear) is not Linear or linear.has_bias or module.proj._modules:
            raise UnsupportedError("its router is not one plain weight")
        binder.claim("scalar_root_size", weights=["scale", "per_expert_scale"])
        self.scoring, self.choice_bias, self.eps = (
            "softmax",
            "",
            binder["norm"].bind(RMSNorm, False).eps,
        )
        self.top_k, self.n, self.k = module.config.top_k_experts, linear.n, linear.k
        self.parameters = {
            "input_scales": True,
            "alpha": float(f"{module.scalar_root_size:.8g}"),
            "scale": 1.0,
        }
        self.parameters |= dict.fromkeys(("round_logits", "renormalize", "expert_scales"), True)

    def fallback_reason(self, module: Any) -> str | None:
        return None if module.config.top_k_experts == self.top_k else "top_k_experts was changed"

    def route(self, launch: Launch, parent: Any, module: Any, x: Any, norm: Any) -> Any:
        weights = tensor(module._modules["proj"], "weight"), tensor(module, "scale")
        x, logits = launch(self._kernel, x, norm, *weights)
        factors = tensor(module, "per_expert_scale")
        return x, *launch(self._kernel, logits, factors, entry_point="choose")

    def probe(self, module: Any) -> None:
        linear, scale = probes.Linear(HIDDEN, self.n, bias=False), probes.random(HIDDEN)
        scale /= module.scalar_root_size
        twin = probes.small(module, proj=linear, scale=scale, norm=probes.small(module.norm))
        for x, _ in probes.trials(twin):
            *_, scores, chosen = twin(x := x.flatten(0, 1))
            rows = torch.rms_norm(x, (HIDDEN,), scale * module.scalar_root_size, self.eps)
            experts, expected = self.formula(linear(rows))
            if not torch.equal(chosen, experts):
                raise probes.MismatchError("its choice of experts differs")
            probes.require_close("its scores", scores, expected * twin.per_expert_scale[experts])
