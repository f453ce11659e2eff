"""A mixture of experts in torch: its definition, and as transformers runs it."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils.weak import WeakIdKeyDictionary

from kgen.families.moe.parameters import PROJECTIONS, MoeParameters
from kgen.kit.tensors import widen
from kgen.patcher.quantized import layout
from kgen.patcher.quantized.experts import in_input_order

Given = Mapping[str, torch.Tensor]  # a call's arguments, by name


class Reference:
    def __init__(self, parameters: MoeParameters) -> None:
        self.parameters = parameters

    def run(self, *arguments: Any) -> torch.Tensor:
        p = self.parameters
        given = dict(zip(p.signature.arguments, arguments, strict=False))
        x, logits = given["x"], given.get("logits", given["x"])
        if p.is_routed:
            scores, experts = (given[name].reshape(-1, p.top_k) for name in ("scores", "experts"))
        else:
            scores, experts = self.route(logits.reshape(-1, logits.shape[-1])[:, : p.experts])
        y = self.mix(x.reshape(-1, x.shape[-1]), experts, scores, given).view(x.shape)
        if p.shared_expert:
            y = y + logits[..., -1:].to(y.dtype).sigmoid() * given["shared"]
        return (y if given.get("residual") is None else y + given["residual"]).to(x.dtype)

    def weight(self, given: Given, name: str, index: Any) -> torch.Tensor:
        """Quantized ones are exact in float64, and else rounded as the tensor cores get them."""
        p, dtype = self.parameters, given["x"].dtype
        if (scheme := p.scheme_of(name)) is None:
            return given[name][index].mT if p.layout == "transposed" else given[name][index]
        scales = given[f"{name}_scales"][index]
        zeros = given[f"{name}_zeros"][index] if p.zero_points else None
        rows = given[f"{name}_row_scales"][index] if scheme.has_row_scales else None
        scales = scales.to(dtype) if scheme.is_integer else scales
        weight = layout.dequantize(
            scheme, given[name][index], scales, zeros, None, rows, dtype=dtype
        )
        return in_input_order(weight, given["order"][index]) if scheme.act_order else weight

    def route(self, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Of equal logits the first wins, which `topk` leaves open."""
        experts = logits.argsort(dim=1, descending=True, stable=True)[:, : self.parameters.top_k]
        return self._scaled(widen(logits).softmax(1).gather(1, experts)), experts

    def mix(
        self, x: torch.Tensor, experts: torch.Tensor, scores: torch.Tensor, given: Given
    ) -> torch.Tensor:
        y = torch.zeros_like(widen(x))
        for expert in experts.unique().tolist():
            token, place = torch.where(experts == expert)
            gate_up, down = (widen(self.weight(given, name, expert)) for name in PROJECTIONS)
            first, second = (
                widen(given[f"{name}_bias"][expert]) if self.parameters.bias else None
                for name in PROJECTIONS
            )
            inner = self._activated(F.linear(widen(x[token]), gate_up, first)).to(x.dtype)
            output = F.linear(widen(inner), down, second).to(x.dtype)
            y[token] += scores[token, place, None] * output
        return y

    def _activated(self, product: torch.Tensor) -> torch.Tensor:
        p = self.parameters
        if not p.is_gated:
            return product.relu().square()
        interleaved = product[:, ::2], product[:, 1::2]
        gate, up = product.chunk(2, 1) if p.layout == "halves" else interleaved
        if p.activation == "clamped_swiglu":
            gate = gate.clamp(max=p.limit)
            return gate * (1.702 * gate).sigmoid() * (up.clamp(-p.limit, p.limit) + 1)
        if p.activation == "gelu_tanh":  # spelled out, since torch's turns infinity into NaN
            return gate * (1.5957691216057308 * (gate + 0.044715 * gate**3)).sigmoid() * up
        return F.silu(gate) * up

    def _scaled(self, scores: torch.Tensor) -> torch.Tensor:
        return scores / scores.sum(1, keepdim=True) if self.parameters.renormalize else scores


class GroupedMm(Reference):
    """transformers' own experts, after its own routing. It keeps quantized weights in 16 bits."""

    def __init__(self, parameters: MoeParameters) -> None:
        from transformers import MixtralConfig
        from transformers.models.mixtral.modeling_mixtral import MixtralExperts

        super().__init__(parameters)
        config = MixtralConfig(num_local_experts=parameters.experts)
        config._experts_implementation = "grouped_mm"
        with torch.device("meta"):
            self._module = MixtralExperts(config)
        self._dequantized = WeakIdKeyDictionary()

    def route(self, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        scores, experts = logits.softmax(1, dtype=torch.float32).topk(self.parameters.top_k)
        return self._scaled(scores).to(logits.dtype), experts

    def mix(
        self, x: torch.Tensor, experts: torch.Tensor, scores: torch.Tensor, given: Given
    ) -> torch.Tensor:
        for name in PROJECTIONS:
            weight = given[name]
            if self.parameters.scheme and weight not in self._dequantized:
                self._dequantized[weight] = self.weight(given, name, ...)
            vars(self._module)[f"{name}_proj"] = self._dequantized.get(weight, weight)
        y: torch.Tensor = self._module(x, experts, scores)
        return y
