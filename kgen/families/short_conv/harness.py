"""The gated short convolution in torch."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F

from kgen.families.short_conv.parameters import ShortConvParameters
from kgen.kit import tensors as kinds
from kgen.kit.harness import Implementation
from kgen.kit.recurrent.harness import RecurrentHarness
from kgen.kit.recurrent.spans import spans
from kgen.kit.tensors import Values, widen


class Reference:
    """The definition. It rounds the convolution's inputs, as the ring holds them."""

    def run(self, x: torch.Tensor, conv_state: torch.Tensor, *others: torch.Tensor) -> torch.Tensor:
        (B, C, values), (*indices, weight) = widen(x).chunk(3, 1), others
        y, taps = torch.zeros_like(C, dtype=x.dtype), weight.shape[1]
        for span in spans(len(conv_state), *indices):
            window = span.window(conv_state, (B * values)[span.rows].to(x.dtype), taps)
            y[span.rows] = C[span.rows] * (widen(window).unfold(0, taps, 1) * weight).sum(-1)
        return y

    prefill = run


class Builtin:
    """torch's convolution on sequences of one length. It keeps no state."""

    def run(self, x: torch.Tensor, _: torch.Tensor, *others: torch.Tensor) -> torch.Tensor:
        rows, weight = torch.unflatten(x, 0, (len(others[0]), -1)), others[-1]
        B, C, values = rows.mT.chunk(3, 1)
        inputs = F.pad(B * values, (weight.shape[1] - 1, 0))
        return C * F.conv1d(inputs, weight[:, None], groups=len(weight))

    prefill = run


class ShortConvHarness(RecurrentHarness):
    parameters: ShortConvParameters

    def reference(self) -> Implementation:
        return Reference()

    def peers(self) -> Mapping[str, Implementation]:
        return {"torch": Builtin()}

    def extremes(self) -> Mapping[str, Values]:
        """A product of three larger values would leave float16's range."""
        return {**super().extremes(), "large values": kinds.normal(scale=5.0)}
