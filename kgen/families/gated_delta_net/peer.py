"""A gated delta net in batched torch operations, which a CUDA graph can hold."""

import torch
import torch.nn.functional as F

from kgen.families.gated_delta_net.parameters import DeltaNetParameters
from kgen.families.gated_delta_net.reference import Layer

_CHUNK = 64


class Batched:
    """For the workloads: steps of sequences with a past, and new prompts of one length."""

    def __init__(self, parameters: DeltaNetParameters) -> None:
        self._parameters = parameters

    def run(self, x: torch.Tensor, *arguments: torch.Tensor) -> torch.Tensor:
        conv_state, state, slots, lengths, *weights = arguments
        layer, ring, copies = Layer(self._parameters, *weights), conv_state.shape[1], state.shape[1]
        channels, z, b, a = layer.projections(x)
        conv_state[slots, (lengths - 1) % ring] = channels
        tokens = lengths[:, None] + torch.arange(-self._parameters.taps, 0, device=x.device)
        q, k, v = (
            t.transpose(1, 2) for t in layer.heads(conv_state[slots[:, None], tokens % ring])
        )
        new = state[slots, (lengths - 1) % copies] * layer.log_decay(a).exp()[..., None, None]
        new += k.mT * (b.float().sigmoid()[..., None, None] * (v - k @ new))
        state[slots, lengths % copies] = new
        return layer.gated_norm((q @ new)[:, :, 0], z)

    def prefill(self, x: torch.Tensor, *arguments: torch.Tensor) -> torch.Tensor:
        conv_state, state, slots, _, _, _, *weights = arguments
        layer, ring = Layer(self._parameters, *weights), conv_state.shape[1]
        channels, z, b, a = layer.projections(x.unflatten(0, (len(slots), -1)))
        length = z.shape[1]
        last = torch.arange(max(length - ring, 0), length, device=x.device)
        conv_state[slots[:, None], last % ring] = channels[:, last]
        heads = layer.heads(F.pad(channels, (0, 0, self._parameters.taps - 1, 0)))
        inputs = [*heads, b.float().sigmoid()[..., None], layer.log_decay(a)[..., None]]
        new, outs = state.new_zeros(len(slots), *state.shape[2:]), []
        chunks = (each.transpose(1, 2).split(_CHUNK, 2) for each in inputs)
        for q, k, v, beta, log_decay in zip(*chunks, strict=True):
            total = log_decay.cumsum(2)
            between = (total - total.mT).tril().exp().tril()
            wanted = beta * (v - total.exp() * (k @ new))
            delta = torch.linalg.solve_triangular(
                beta * (k @ k.mT) * between, wanted, upper=False, unitriangular=True
            )
            outs.append(total.exp() * (q @ new) + (q @ k.mT * between) @ delta)
            new = total[:, :, -1:].exp() * new + k.mT @ (between[:, :, -1:].mT * delta)
        state[slots, length % state.shape[1]] = new
        return layer.gated_norm(torch.cat(outs, 2).transpose(1, 2), z).flatten(0, 1)
