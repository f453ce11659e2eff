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
from ..parts import Binder, Part, tensor
from ..probes import HIDDEN


@dataclass
class GemmaRouter(TopKRouter):
    """It takes the layer's input, and so the kernel gives the experts' norm the same eps."""

    def bind(self, binder: Binder) -> None:
        module, linear = binder.module, binder["proj"].bind(Linear)
        if type(linear) is not Linear or linear.has_bias:
            raise UnsupportedError("its router is not one plain weight")
        binder.claim("scalar_root_size", weights=["scale", "per_expert_scale"])
        norm, alpha = binder["norm"].bind(RMSNorm, False), float(f"{module.scalar_root_size:.8g}")
        self.scoring, self.choice_bias, self.eps = "softmax", "", norm.eps
        self.top_k, self.n, self.k = module.config.top_k_experts, linear.n, linear.k
        self.parameters = {"input_scales": True, "alpha": alpha, "scale": 1.0}
        self.parameters |= dict.fromkeys(("round_logits", "renormalize", "expert_scales"), True)
        self._lora: Any = None
        if "lora" in module.proj._modules:
            own = (binder, ["proj"], [self.n], norm, None, alpha)
            self._lora = binder["proj.lora"].bind(Part, *own)

    def fallback_reason(self, module: Any) -> str | None:
        return None if module.config.top_k_experts == self.top_k else "top_k_experts was changed"

    def route(self, launch: Launch, parent: Any, module: Any, x: Any, norm: Any) -> Any:
        linear, scale = module._modules["proj"], tensor(module, "scale")
        normalized, logits = launch(self._kernel, x, norm, tensor(linear, "weight"), scale)
        if self._lora:
            logits = self._lora.add(launch, [linear], x, logits.to(x.dtype), scale).float()
        factors = tensor(module, "per_expert_scale")
        return normalized, *launch(self._kernel, logits, factors, entry_point="choose")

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
