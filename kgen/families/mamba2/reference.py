"""Mamba-2 in torch."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from kgen.families.mamba2.parameters import MambaParameters
from kgen.kit.recurrent.spans import spans
from kgen.kit.tensors import widen

Rounding = Callable[[torch.Tensor], torch.Tensor]


class Reference:
    """The definition, as the plain recurrence. Of all that it computes, it rounds only y."""

    def __init__(self, parameters: MambaParameters, grid: float | None = None) -> None:
        self._parameters, self._grid = parameters, grid

    def rounded_otherwise(self) -> list["Reference"]:
        """With prefills in chunks, whose products take operands of the file's dtype."""
        return [Reference(self._parameters, grid) for grid in (0.61, 0.87, 1.0)]

    def run(self, *arguments: Any) -> torch.Tensor:
        given = dict(zip(self._parameters.step.tensors, arguments, strict=True))
        return Reference(self._parameters)._advance(given, 0.0, math.inf)

    def prefill(self, *arguments: Any, dt_min: float = 0.0, dt_max: float = 1e9) -> torch.Tensor:
        given = dict(zip(self._parameters.prefill.tensors, arguments, strict=False))
        return self._advance(given, dt_min, dt_max)

    def _advance(self, given: dict[str, Any], dt_min: float, dt_max: float) -> torch.Tensor:
        p, x, states = self._parameters, given["x"], given["state"]
        heads, inner, grid = len(given["D"]), len(given["norm_weight"]), self._grid
        indices = [given[n] for n in ("slots", "lengths", "starts", "counts") if n in given]
        y: torch.Tensor = x.new_zeros(len(x), inner)

        def rounded(value: torch.Tensor) -> torch.Tensor:
            return value if grid is None else (value * grid).to(x.dtype).to(value.dtype) / grid

        for span in spans(len(states), *indices):
            z, channels, dt = x[span.rows].tensor_split([inner, -heads], 1)
            window = widen(span.window(given["conv_state"], channels, p.taps)).unfold(0, p.taps, 1)
            mixed = F.silu((window * given["conv_weight"]).sum(-1) + given.get("conv_bias", 0))
            if given.get("mask") is not None:
                mixed = mixed.where(given["mask"][span.rows, None], 0)
            mixed = rounded(mixed)
            values = mixed[:, :inner].unflatten(1, (heads, -1))
            groups = mixed[:, inner:].unflatten(1, (-1, p.state_size))
            B, C = groups.repeat_interleave(p.heads // p.groups, 1).chunk(2, 1)
            dt = F.softplus(widen(dt) + given["dt_bias"], threshold=40).clamp(dt_min, dt_max)
            tokens = (values, B, C, dt[..., None], (-widen(given["A_log"]).exp() * dt)[..., None])
            out, after = scan(span.state(states), tokens, 1 if grid is None else p.chunk, rounded)
            gated = (out + given["D"][:, None] * values).flatten(1) * F.silu(widen(z))
            gated = gated.unflatten(1, (-1, p.norm_width))
            gated = gated * (gated.square().mean(-1, keepdim=True) + p.eps).rsqrt()
            y[span.rows] = gated.flatten(1) * given["norm_weight"]
            states[span.slot, span.length % states.shape[1]] = after
        return y


def scan(
    state: torch.Tensor, tokens: tuple[torch.Tensor, ...], chunk: int, rounded: Rounding
) -> tuple[torch.Tensor, torch.Tensor]:
    """`tokens` are `[tokens, heads, ...]`: values, B, C, time steps, and the logs of decays."""
    outputs = []
    for pieces in zip(*(each.split(chunk) for each in tokens), strict=True):
        values, B, C, dt, logs = (each.transpose(0, 1) for each in pieces)
        sums = logs.clamp(min=-111).cumsum(1)  # exp(-111) is 0 in float32
        weights = (C @ B.mT * dt.mT * (sums - sums.mT).clamp(max=0).exp()).tril()
        outputs.append(rounded(weights) @ values + C @ rounded(state).mT * sums.exp())
        total = sums[:, -1:]
        state = state * total.exp() + rounded(values * dt * (total - sums).exp()).mT @ B
    return torch.cat(outputs, 1).transpose(0, 1), state
