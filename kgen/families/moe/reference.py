"""A mixture of experts in torch: its definition, and as transformers runs it."""

import torch
import torch.nn.functional as F

from kgen.families.moe.parameters import MoeParameters
from kgen.kit.tensors import widen


class Reference:
    def __init__(self, parameters: MoeParameters) -> None:
        self.parameters = parameters

    def run(
        self,
        x: torch.Tensor,
        logits: torch.Tensor,
        gate_up: torch.Tensor,
        down: torch.Tensor,
        *addends: torch.Tensor | None,
    ) -> torch.Tensor:
        p = self.parameters
        shares, experts = self.route(logits.reshape(-1, logits.shape[-1])[:, : p.experts])
        y = self.mix(x.reshape(-1, x.shape[-1]), experts, shares, gate_up, down).view(x.shape)
        gates = [widen(logits[..., -1:]).sigmoid()] * p.shared_expert
        for gate, addend in zip([*gates, None], addends, strict=False):
            if addend is not None:
                y = y + (addend if gate is None else gate.to(y.dtype) * addend)
        return y.to(x.dtype)

    def route(self, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Of equal logits the first wins, which `topk` leaves open."""
        experts = logits.argsort(dim=1, descending=True, stable=True)[:, : self.parameters.top_k]
        return self._scaled(widen(logits).softmax(1).gather(1, experts)), experts

    def mix(
        self,
        x: torch.Tensor,
        experts: torch.Tensor,
        shares: torch.Tensor,
        gate_up: torch.Tensor,
        down: torch.Tensor,
    ) -> torch.Tensor:
        y = torch.zeros_like(widen(x))
        for expert in experts.unique().tolist():
            token, place = torch.where(experts == expert)
            gate, up = F.linear(widen(x[token]), widen(gate_up[expert])).chunk(2, dim=1)
            inner = widen((F.silu(gate) * up).to(x.dtype))
            output = F.linear(inner, widen(down[expert])).to(x.dtype)
            y[token] += shares[token, place, None] * output
        return y

    def _scaled(self, shares: torch.Tensor) -> torch.Tensor:
        return shares / shares.sum(1, keepdim=True) if self.parameters.renormalize else shares


class GroupedMm(Reference):
    """transformers' own experts, after the routing that its models do."""

    def __init__(self, parameters: MoeParameters) -> None:
        from transformers import MixtralConfig
        from transformers.models.mixtral.modeling_mixtral import MixtralExperts

        super().__init__(parameters)
        config = MixtralConfig(num_local_experts=parameters.experts)
        config._experts_implementation = "grouped_mm"
        with torch.device("meta"):
            self._module = MixtralExperts(config)

    def route(self, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        shares, experts = logits.softmax(1, dtype=torch.float32).topk(self.parameters.top_k)
        return self._scaled(shares).to(logits.dtype), experts

    def mix(
        self,
        x: torch.Tensor,
        experts: torch.Tensor,
        shares: torch.Tensor,
        gate_up: torch.Tensor,
        down: torch.Tensor,
    ) -> torch.Tensor:
        vars(self._module).update(gate_up_proj=gate_up, down_proj=down)
        y: torch.Tensor = self._module(x, experts, shares)
        return y
