"""RoPE's cosines and sines for the next steps of each row, from the model's own module."""

from typing import Any

import torch

from .decoder import Decoder, Inspected

STEPS = 256  # for which the tables have room


class Angles:
    """Row r's step s is entry `r * STEPS + s`, so each row may be at any position."""

    def __init__(self, decoder: Decoder, kinds: set[str | None], batch: int, like: Any) -> None:
        self._decoder = decoder
        shape = (batch, STEPS, decoder.sizes.rotary_dim // 2)
        ones = like.new_ones(shape, dtype=torch.float32)
        # A layer without RoPE turns by no angle.
        self._tables = {kind: (ones.clone(), torch.zeros_like(ones)) for kind in kinds}
        self._scales = [ones[..., 0].clone()] if decoder.architecture.query_scales else []

    def tables(self, kind: str | None) -> list[torch.Tensor]:
        return [table.flatten(0, 1) for table in (*self._tables[kind], *self._scales)]

    def fill(self, seen: Inspected, positions: torch.Tensor, most: int) -> int:
        """From each row's next position, as `[..., batch, 1]`. Returns for how many steps."""
        rotary, steps = seen.backbone.rotary_emb, min(max(most, 1), STEPS)
        for kind in self._tables.keys() - {None}:
            steps = min(steps, _steps_alike(rotary, kind, positions))
        positions = positions + torch.arange(steps, device=positions.device)
        for kind, tables in self._tables.items():
            if kind is not None:
                for table, values in zip(tables, seen.angles(kind, positions), strict=True):
                    table[:, :steps] = values
        for table in self._scales:
            scales = self._decoder.query_scales(seen, positions)
            table[:, :steps] = scales[:, 0, :, 0].to(seen.norm_weight.dtype)
        return steps


def has_state(seen: Inspected) -> bool:
    """Whether the model's module remembers the positions that it was asked for."""
    rope_type = seen.backbone.rotary_emb.rope_type
    names = rope_type.values() if isinstance(rope_type, dict) else [rope_type]
    return any(name == "longrope" or "dynamic" in name for name in names)


def _steps_alike(rotary: Any, kind: str | None, positions: torch.Tensor) -> int:
    """Some kinds of RoPE take other frequencies as the furthest position grows."""
    rope_type = rotary.rope_type[kind] if kind else rotary.rope_type
    if rope_type == "longrope":
        settings = rotary.config.rope_parameters
        limit = (settings[kind] if kind else settings)["original_max_position_embeddings"]
        left = limit - int(positions.max())
        return left if left > 0 else STEPS
    if "dynamic" in rope_type:
        return max(rotary.original_max_seq_len - int(positions.max()) - 1, 1)
    return STEPS
