"""A layer's experts, with weights that stay packed."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from ..clamped import clamped_swiglu
from . import layout
from .modules import PackedWeight


def in_input_order(gate_up: torch.Tensor, order: torch.Tensor) -> torch.Tensor:
    """Stored column j of the gate goes to `order[..., 0, j]`, and of the up to `[..., -1, j]`."""
    parts = gate_up.unflatten(-2, (order.shape[-2], -1))
    columns = order.long().unsqueeze(-2).expand_as(parts)
    return torch.zeros_like(parts).scatter_add_(-1, columns, parts).flatten(-3, -2)


class OrderedGateUp(PackedWeight):
    """Its order is `[experts, 1, K]`, or `[experts, 2, K]` where gates and ups do not share one."""

    order: torch.Tensor

    def dequantized(self, dtype: torch.dtype | None = None, index: Any = ...) -> torch.Tensor:
        zeros = None if self.zeros is None else self.zeros[index]
        tensors = (self.packed[index], self.scales[index], zeros)
        stored = layout.dequantize(self.scheme, *tensors, dtype=dtype or self.dtype)
        return in_input_order(stored, self.order[index])


class PackedExperts(nn.Module):
    """In the place of transformers' own. Its forward is plain torch, which a patch replaces."""

    def __init__(self, original: Any, gate_up: PackedWeight, down: PackedWeight) -> None:
        """Each weight is a stack of `[N, K]`, whose rows are in the original's order."""
        super().__init__()
        self.gate_up, self.down, self.is_transposed = gate_up, down, False
        for name in ("has_gate", "is_concatenated", "has_bias", "act_fn", "limit", "alpha"):
            setattr(self, name, getattr(original, name, None))
        for name in ("gate_up", "down"):
            self.register_parameter(f"{name}_bias", getattr(original, f"{name}_proj_bias", None))

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        y = torch.zeros_like(hidden_states, dtype=torch.float32)
        for expert in top_k_index.unique().tolist():
            token, place = torch.where(top_k_index == expert)
            gate_up, down = (each.dequantized(index=expert) for each in (self.gate_up, self.down))
            first, second = (b if b is None else b[expert] for b in self._parameters.values())
            inner = self._activated(F.linear(hidden_states[token], gate_up, first))
            y[token] += F.linear(inner, down, second) * top_k_weights[token, place, None]
        return y.to(hidden_states.dtype)

    def _activated(self: Any, y: torch.Tensor) -> Any:
        if not self.has_gate:
            return self.act_fn(y)
        gate, up = y.chunk(2, -1) if self.is_concatenated else (y[:, ::2], y[:, 1::2])
        return self.act_fn(gate) * up if self.act_fn else clamped_swiglu(gate, up, self.limit)
