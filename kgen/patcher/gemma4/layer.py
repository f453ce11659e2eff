"""A layer that scales its output, and may have experts beside its MLP or an input of its own."""

from dataclasses import dataclass
from typing import Any

import torch

from .. import probes
from ..errors import UnsupportedError
from ..ffn.dense import Activation
from ..ffn.routed import RoutedExperts
from ..kernels import Launch
from ..layer import Branch, Layer, weight_of
from ..linear.projection import Projection
from ..norm import RMSNorm
from ..parts import Binder, tensor
from .router import GemmaRouter

_AFTER_MLP, _AFTER_EXPERTS = "post_feedforward_layernorm_1", "post_feedforward_layernorm_2"
_BEFORE_EXPERTS, _AFTER_INPUT = "pre_feedforward_layernorm_2", "post_per_layer_input_norm"


@dataclass
class GemmaLayer(Layer):
    mixer_branch: Branch = Branch("self_attn", "input_layernorm", "post_attention_layernorm")
    ffn_branch: Branch = Branch("mlp", "pre_feedforward_layernorm", "post_feedforward_layernorm")

    def bind(self, binder: Binder) -> None:
        self._has_experts = getattr(binder.module, "enable_moe_block", False)
        self._has_input = bool(getattr(binder.module, "hidden_size_per_layer_input", 0))
        # Some classes take the argument even where they have no use for it.
        self.inputs = ("per_layer_input",) * hasattr(binder.module, "hidden_size_per_layer_input")
        if self._has_experts:
            self._bind_experts(binder)
        if self._has_input:
            activation = binder["act_fn"].bind(Activation).name
            self._gate = Projection(binder, "per_layer_input_gate", epilogue=activation)
            self._projection = Projection(binder, "per_layer_projection")
        self._last = str(_AFTER_INPUT if self._has_input else self.ffn_branch.after)
        last = binder[self._last]
        self._scaled = last.kernel(**last.bind(RMSNorm).then("add_scale"))
        super().bind(binder)
        binder.claim("enable_moe_block", "hidden_size_per_layer_input", weights=["layer_scalar"])

    def _bind_experts(self, binder: Binder) -> None:
        self._router, norm = (
            binder["router"].bind(GemmaRouter),
            binder[_BEFORE_EXPERTS].bind(RMSNorm),
        )
        if norm.eps != self._router.eps:
            raise UnsupportedError("the norms of its router and its experts differ in eps")
        self._router.bind_kernel(binder, norm, None)
        self._experts = RoutedExperts(binder["experts"], self._router)
        first, second = binder[_AFTER_MLP], binder[_AFTER_EXPERTS]
        self._norms = (
            first.kernel(**first.bind(RMSNorm).entry),
            second.kernel(**second.bind(RMSNorm).then("add")),
        )

    def finish(self, launch: Launch, layer: Any, x: torch.Tensor, mixed: Any, *own: Any) -> Any:
        x = self.add_mixed(launch, layer, mixed, x)
        y = self._feed_forward(launch, layer, x, x)
        if self._has_input:
            after = str(self.ffn_branch.after)
            x = launch(self._adds[after], y, x, weight_of(layer, after))
            y = self._gated_input(launch, layer, x, *own)
        weights = weight_of(layer, self._last), tensor(layer, "layer_scalar")
        return launch(self._scaled, y, x, *weights)

    def finish_in_float32(
        self, launch: Launch, layer: Any, residual: Any, mixed: Any, *own: Any
    ) -> None:
        after, zeros = str(self.ffn_branch.after), residual.zeros
        residual.add(self.add_mixed(launch, layer, mixed, zeros))
        to_route = residual.rounded() if self._has_experts else None
        y = self._feed_forward(launch, layer, residual.ffn_input(), to_route)
        if self._has_input:
            residual.add(launch(self._adds[after], y, zeros, weight_of(layer, after)))
            y = self._gated_input(launch, layer, residual.rounded(), *own)
        weights = weight_of(layer, self._last), tensor(layer, "layer_scalar")
        residual.x.mul_(residual.layer.layer_scalar)
        residual.add(launch(self._scaled, y, zeros, *weights))

    def _gated_input(self, launch: Launch, layer: Any, x: torch.Tensor, own: torch.Tensor) -> Any:
        gate = self._gate(launch, layer, x)
        gate = layer.act_fn(gate) if self._gate.adapters else gate
        return self._projection(launch, layer, gate.mul_(own))

    def _feed_forward(self, launch: Launch, layer: Any, x: torch.Tensor, to_route: Any) -> Any:
        """The MLP comes after the router, so that its weights load during the choice."""
        children, norm = layer._modules, weight_of(layer, self.ffn_branch.before)
        if not self._has_experts:
            return self.ffn.forward(launch, children["mlp"], x, norm, None)
        experts_norm = weight_of(layer, _BEFORE_EXPERTS)
        routed = self._router.route(launch, layer, children["router"], to_route, experts_norm)
        dense = self.ffn.forward(launch, children["mlp"], x, norm, None)
        dense = launch(self._norms[0], dense, weight_of(layer, _AFTER_MLP))
        sparse = self._experts(launch, children["experts"], routed)
        return launch(self._norms[1], sparse, dense, weight_of(layer, _AFTER_EXPERTS))

    def finish_unfused(self, layer: Any, x: torch.Tensor, y: torch.Tensor, *own: Any) -> Any:
        x = super().finish_unfused(layer, x, y)
        if self._has_input:
            y = layer.per_layer_projection(layer.act_fn(layer.per_layer_input_gate(x)) * own[0])
            x = x + getattr(layer, _AFTER_INPUT)(y)
        return x * layer.layer_scalar

    def ffn_unfused(self, layer: Any, x: torch.Tensor) -> Any:
        dense, rows = super().ffn_unfused(layer, x), x.flatten(0, -2)
        if not self._has_experts:
            return dense
        _, scores, chosen = layer.router(rows)
        sparse = layer.experts(getattr(layer, _BEFORE_EXPERTS)(rows), chosen, scores).view(x.shape)
        return getattr(layer, _AFTER_MLP)(dense) + getattr(layer, _AFTER_EXPERTS)(sparse)

    def idle_bytes(self, layer: Any, tokens: int) -> float:
        return self._experts.idle_bytes(layer.experts, tokens) if self._has_experts else 0

    def stand_ins(self) -> dict[str, Any]:
        return {"router": _Router(), "experts": _Experts()}


class _Router(probes.Marker):
    def forward(self, hidden_states: torch.Tensor) -> Any:
        return None, super().forward(hidden_states), hidden_states.cos()


class _Experts(probes.Marker):
    def forward(self, x: torch.Tensor, chosen: Any, scores: Any) -> Any:  # type: ignore[override]
        return super().forward(x) + 2 * chosen + 3 * scores
