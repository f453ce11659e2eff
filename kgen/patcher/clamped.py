"""gpt-oss's gating."""

import torch

CLAMPED_ALPHA = 1.702


def clamped_swiglu(gate: torch.Tensor, up: torch.Tensor, limit: float) -> torch.Tensor:
    gate = gate.clamp(max=limit)
    return gate * (CLAMPED_ALPHA * gate).sigmoid() * (up.clamp(-limit, limit) + 1)
