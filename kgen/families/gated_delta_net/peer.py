"""A gated delta net in batched torch operations, which a CUDA graph can hold."""

import torch
import torch.nn.functional as F

from kgen.families.gated_delta_net import rules
from kgen.families.gated_delta_net.parameters import DeltaNetParameters
from kgen.families.gated_delta_net.reference import Layer


class Batched:
    """For the workloads: steps of sequences with a past, and new prompts of one length."""

    def __init__(self, parameters: DeltaNetParameters) -> None:
        self._parameters = parameters

    def run(self, x: torch.Tensor, *arguments: torch.Tensor) -> torch.Tensor:
        conv_state, state, slots, lengths, *weights = arguments
        layer, ring, copies = Layer(self._parameters, *weights), conv_state.shape[1], state.shape[1]
        channels, z, b, a = layer.projections(x[:, None])
        conv_state[slots, (lengths - 1) % ring] = channels[:, 0]
        seen = lengths[:, None] + torch.arange(-self._parameters.taps, 0, device=x.device)
        tokens = layer.tokens(conv_state[slots[:, None], seen % ring], b, a)
        out, new = rules.recurrent(state[slots, (lengths - 1) % copies], tokens)
        state[slots, lengths % copies] = new
        return layer.gated_norm(out, z)[:, 0]

    def prefill(self, x: torch.Tensor, *arguments: torch.Tensor) -> torch.Tensor:
        conv_state, state, slots, _, _, _, *weights = arguments
        layer, ring = Layer(self._parameters, *weights), conv_state.shape[1]
        channels, z, b, a = layer.projections(x.unflatten(0, (len(slots), -1)))
        length = z.shape[1]
        last = torch.arange(max(length - ring, 0), length, device=x.device)
        conv_state[slots[:, None], last % ring] = channels[:, last]
        tokens = layer.tokens(F.pad(channels, (0, 0, self._parameters.taps - 1, 0)), b, a)
        out, new = rules.chunked(state.new_zeros(len(slots), *state.shape[2:]), tokens, 64)
        state[slots, length % state.shape[1]] = new
        return layer.gated_norm(out, z).flatten(0, 1)
