"""Asks a model's rotary embedding for cos and sin, ahead of the steps that use them."""

from typing import Any

import torch


def name_in(backbone: Any) -> str:
    return "pos_emb" if "pos_emb" in backbone._modules else "rotary_emb"


def cos_sin(rotary: Any, like: Any, layer_type: str, positions: torch.Tensor, dim: int) -> Any:
    """`layer_type` is empty if all layers take the same. Most modules have each value twice."""
    found = rotary(like, positions, *[layer_type] * bool(layer_type))
    return [values.narrow(-1, 0, dim // 2) for values in found]


def has_state(rotary: Any) -> bool:
    """Whether it remembers the positions that it was asked for."""
    return any(name == "longrope" or "dynamic" in name for name in _types(rotary).values())


def steps_alike(rotary: Any, positions: torch.Tensor, most: int) -> int:
    """From these positions on. Some kinds take other frequencies as the furthest one grows."""
    for layer_type, name in _types(rotary).items():
        if name == "longrope":
            settings = rotary.config.rope_parameters
            limit = settings.get(layer_type, settings)["original_max_position_embeddings"]
            most = min(most, left) if (left := limit - int(positions.max())) > 0 else most
        elif "dynamic" in name:
            most = min(most, max(rotary.original_max_seq_len - int(positions.max()) - 1, 1))
    return most


def _types(rotary: Any) -> dict[str, str]:
    found = "none" if rotary is None else rotary.rope_type
    return found if isinstance(found, dict) else {"": found}
