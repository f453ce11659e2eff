"""A short convolution between two gates."""

import copy
from typing import Any, Self

import torch

from .. import probes
from ..errors import UnsupportedError
from ..norm import RMSNorm
from ..parts import Binder, tensor
from ..probes import HIDDEN
from .recurrent import Convolve, RecurrentMixer


class ShortConv(RecurrentMixer):
    def bind(self, binder: Binder, norm: RMSNorm | None, alpha: float | None) -> None:
        binder.claim("conv_kernel_size", "layer_idx")
        binder["conv"].claim(weights=["weight"])
        if binder.module.conv.bias is not None:
            raise UnsupportedError("its convolution has a bias")
        self.channels, self.taps = len(binder.module.conv.weight), binder.module.conv_kernel_size
        widths = (3 * self.channels, self.channels)
        self.bind_projections(binder, [self.projections], norm, alpha, *widths)
        sizes = {"channels": self.channels, "taps": self.taps}
        self.kernel = binder.kernel("short_conv", **sizes, early_loads=True)

    def weights(self, module: Any) -> list[torch.Tensor]:
        return [tensor(module._modules["conv"], "weight").squeeze(1)]

    def small(self, module: Any) -> tuple[Self, Any]:
        mixer, weight = copy.copy(self), probes.random(HIDDEN, 1, self.taps)
        mixer.channels, conv = HIDDEN, probes.small(module.conv, weight=weight)
        linears = {"in_proj": probes.Linear(HIDDEN, 3 * HIDDEN, bias=False)}
        linears["out_proj"] = probes.Linear(HIDDEN, HIDDEN)
        return mixer, probes.small(module, conv=conv, layer_idx=0, **linears)

    def formula(self, module: Any, x: Any, convolve: Convolve, state: Any, **options: Any) -> Any:
        B, C, values = x.chunk(3, -1)
        return C * convolve(B * values), state
