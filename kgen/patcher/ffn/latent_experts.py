"""A mixture whose experts may work in a narrower space than the rest of the model."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from .. import probes
from ..errors import UnsupportedError
from ..kernels import Launch
from ..linear.projection import Projection
from ..norm import RMSNorm
from ..parts import Binder
from .routed import RoutedMixture


@dataclass
class LatentMixture(RoutedMixture):
    """The router and the shared expert take the tokens at their full width."""

    down: str = "fc1_latent_proj"
    up: str = "fc2_latent_proj"

    def bind(self, binder: Binder, norm: RMSNorm | None, alpha: float | None) -> None:
        super().bind(binder, norm, alpha)
        projections = binder[self.down], binder[self.up]
        self._is_latent = any(type(each.module) is not nn.Identity for each in projections)
        if not self._is_latent:
            for each in projections:
                each.claim()
        elif alpha not in (None, 1) or not self.shared:
            raise UnsupportedError("its latent experts are scaled, or have no shared one")
        else:
            self._down = Projection(binder, self.down)
            self._up = Projection(binder, self.up, alpha=1)

    def mix(self, launch: Launch, mlp: Any, routed: Any, residual: Any) -> Any:
        if not self._is_latent:
            return super().mix(launch, mlp, routed, residual)
        x, *choice = routed
        y = super().mix(launch, mlp, (self._down(launch, mlp, x), *choice), None)
        return self._up(launch, mlp, y, residual)

    def stand_ins(self) -> dict[str, Any]:
        identities = {name: probes.unseen(nn.Identity()) for name in (self.down, self.up)}
        return {} if self._is_latent else identities

    def mix_unfused(self, mlp: Any, x: torch.Tensor, *choice: torch.Tensor) -> Any:
        y = super().mix_unfused(mlp, getattr(mlp, self.down)(x), *choice)
        return getattr(mlp, self.up)(y)
