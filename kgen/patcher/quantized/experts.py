"""A layer's experts, with weights that stay packed."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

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
        tensors = (self.packed[index], self.scales[index], zeros, None)
        stored = layout.dequantize(self.scheme, *tensors, dtype or self.dtype)
        return in_input_order(stored, self.order[index])


class PackedExperts(nn.Module):
    """In the place of transformers' own. Its forward is plain torch, which a patch replaces."""

    def __init__(self, original: Any, gate_up: PackedWeight, down: PackedWeight) -> None:
        """Each weight is a stack with one for each expert. A gate lies above its up projection."""
        super().__init__()
        self.gate_up, self.down, self.act_fn = gate_up, down, original.act_fn

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        y = torch.zeros_like(hidden_states, dtype=torch.float32)
        for expert in top_k_index.unique().tolist():
            token, place = torch.where(top_k_index == expert)
            gate_up, down = (each.dequantized(index=expert) for each in (self.gate_up, self.down))
            gate, up = F.linear(hidden_states[token], gate_up).chunk(2, dim=-1)
            y[token] += F.linear(self.act_fn(gate) * up, down) * top_k_weights[token, place, None]
        return y.to(hidden_states.dtype)
