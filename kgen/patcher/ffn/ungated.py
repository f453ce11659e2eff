"""An MLP without a gate."""

from dataclasses import dataclass
from typing import Any

import torch

from .. import probes
from ..errors import UnsupportedError
from ..kernels import Launch
from ..linear.projection import Projection
from ..norm import RMSNorm
from ..parts import Binder
from ..probes import HIDDEN, INTERMEDIATE
from . import FeedForward
from .dense import FORMULAS, Activation


@dataclass
class Mlp(FeedForward):
    """`down_proj(act_fn(up_proj(x)))`."""

    def bind(self, binder: Binder, norm: RMSNorm | None, alpha: float | None) -> None:
        self._formula = binder["act_fn"].bind(Activation).name
        self._up = Projection(binder, "up_proj", norm=norm, epilogue=self._formula)
        self._down = Projection(binder, "down_proj", alpha=alpha)
        if self._up.n != self._down.k:
            raise UnsupportedError("its projections do not fit together in size")

    def forward(self, launch: Launch, mlp: Any, x: torch.Tensor, norm: Any, residual: Any) -> Any:
        inner = self._up(launch, mlp, x, norm)
        return self._down(launch, mlp, mlp.act_fn(inner) if self._up.adapters else inner, residual)

    def probe(self, mlp: Any) -> None:
        up, down = probes.Linear(HIDDEN, INTERMEDIATE), probes.Linear(INTERMEDIATE, HIDDEN)
        twin = probes.small(mlp, up_proj=up, down_proj=down, act_fn=probes.small(mlp.act_fn))
        probes.compare(twin, lambda x: down(FORMULAS[self._formula](up(x))))
