"""A gated delta net in torch, as the plain recurrence."""

from typing import NamedTuple

import torch
import torch.nn.functional as F

from kgen.families.gated_delta_net import rules
from kgen.families.gated_delta_net.parameters import DeltaNetParameters
from kgen.kit.recurrent.spans import spans
from kgen.kit.tensors import widen


class Weights(NamedTuple):
    conv_weight: torch.Tensor
    A_log: torch.Tensor
    dt_bias: torch.Tensor
    norm_weight: torch.Tensor


class Layer:
    """All that surrounds the delta rule. Its tensors may have leading dimensions."""

    def __init__(self, parameters: DeltaNetParameters, *weights: torch.Tensor) -> None:
        self._parameters, self._weights = parameters, Weights(*map(widen, weights))
        self._key_heads = len(self._weights.A_log) // parameters.group

    def projections(self, x: torch.Tensor) -> list[torch.Tensor]:
        """The convolution's channels, z, b and a."""
        p, heads = self._parameters, self._key_heads
        widths = [p.key_dim] * 2 + [p.group * p.value_dim] * 2 + [p.group] * 2
        if p.layout == "split":
            parts = list(x.split([heads * width for width in widths], -1))
        else:
            qkvz, ba = (
                each.unflatten(-1, (heads, -1))
                for each in x.tensor_split([heads * sum(widths[:4])], -1)
            )
            parts = [each.flatten(-2) for each in (*qkvz.split(widths[:4], -1), *ba.chunk(2, -1))]
        return [torch.cat(parts[:3], -1), *parts[3:]]

    def tokens(self, window: torch.Tensor, b: torch.Tensor, a: torch.Tensor) -> rules.Tokens:
        """For each value head, from channels that start `taps - 1` tokens earlier."""
        p, keys = self._parameters, self._key_heads * self._parameters.key_dim
        mixed = F.silu((widen(window).unfold(-2, p.taps, 1) * self._weights.conv_weight).sum(-1))
        qk = mixed[..., : 2 * keys].unflatten(-1, (-1, p.key_dim))
        qk = qk * (qk.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
        q, k = qk.repeat_interleave(p.group, -2).chunk(2, -2)
        v = mixed[..., 2 * keys :].unflatten(-1, (-1, p.value_dim))
        softplus = F.softplus(widen(a) + self._weights.dt_bias, threshold=40)
        gates = widen(b).sigmoid()[..., None], (-self._weights.A_log.exp() * softplus)[..., None]
        return rules.Tokens(*(t.transpose(-2, -3) for t in (q * p.key_dim**-0.5, k, v, *gates)))

    def gated_norm(self, out: torch.Tensor, z: torch.Tensor) -> torch.Tensor:
        out = out.transpose(-2, -3)
        out = out * (out.square().mean(-1, keepdim=True) + self._parameters.eps).rsqrt()
        return ((out * self._weights.norm_weight).flatten(-2) * F.silu(widen(z))).to(z.dtype)


class Reference:
    """The definition. Of all that it computes, it rounds only y."""

    def __init__(self, parameters: DeltaNetParameters, grid: float | None = None) -> None:
        self._parameters, self._grid = parameters, grid

    def rounded_otherwise(self) -> list["Reference"]:
        """With prefills in chunks, whose products take operands of the file's dtype."""
        return [Reference(self._parameters, grid) for grid in (0.61, 0.87, 1.0)]

    def run(self, x: torch.Tensor, *arguments: torch.Tensor) -> torch.Tensor:
        starts = torch.arange(len(x))
        rows = (starts, torch.ones_like(starts))
        return Reference(self._parameters).prefill(x, *arguments[:4], *rows, *arguments[4:])

    def steps(self, x: torch.Tensor, *arguments: torch.Tensor) -> torch.Tensor:
        held, lengths, weights = arguments[:3], arguments[3], arguments[4:]
        outputs = [self.run(token, *held, lengths + i, *weights) for i, token in enumerate(x)]
        width = held[1].shape[2] * held[1].shape[4]
        return torch.stack(outputs) if outputs else x.new_empty(0, x.shape[1], width)

    def prefill(self, x: torch.Tensor, *arguments: torch.Tensor) -> torch.Tensor:
        conv_state, state, *indices = arguments[:6]
        layer, copies = Layer(self._parameters, *arguments[6:]), state.shape[1]
        y = x.new_zeros(len(x), state.shape[2] * state.shape[4])
        for span in spans(len(state), *indices):
            channels, z, b, a = layer.projections(x[span.rows])
            tokens = layer.tokens(span.window(conv_state, channels, self._parameters.taps), b, a)
            out, after = self._rule(span.state(state), tokens, x.dtype)
            y[span.rows], state[span.slot, span.length % copies] = layer.gated_norm(out, z), after
        return y

    def _rule(
        self, state: torch.Tensor, tokens: rules.Tokens, dtype: torch.dtype
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if (grid := self._grid) is None:
            return rules.recurrent(state, tokens)
        return rules.chunked(
            state, tokens, self._parameters.chunk, lambda t: (t * grid).to(dtype).to(t.dtype) / grid
        )
