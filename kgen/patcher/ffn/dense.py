"""A gated MLP, and its activation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from .. import probes
from ..errors import UnsupportedError
from ..kernels import Launch
from ..linear.projection import Projection
from ..linear.sharded import Columns, Rows
from ..norm import RMSNorm
from ..parts import Binder, Part
from ..probes import HIDDEN, INTERMEDIATE
from . import FeedForward

# By the GEMM's names for them.
FORMULAS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": lambda x: x * x.sigmoid(),
    "gelu": lambda x: x * torch.special.ndtr(x),
    "gelu_tanh": lambda x: x * (1.5957691216057308 * (x + 0.044715 * x**3)).sigmoid(),
    "relu2": lambda x: x.relu().square(),
}


@dataclass
class Activation(Part):
    name: str

    def bind(self, binder: Binder) -> None:
        binder.claim("act")

    def probe(self, module: Any) -> None:
        """Within an MLP, GELU would be too near to its approximation to tell them apart."""
        x = torch.linspace(-3, 3, 16, dtype=torch.float64)[:, None]
        got = probes.small(module)(x.clone())
        probes.require_close("its activation", got, FORMULAS[self.name](x))


@dataclass
class GatedMlp(FeedForward):
    """`down_proj(activation(gate) * up)`. The defaults describe Llama."""

    gate_up: tuple[str, ...] = ("gate_proj", "up_proj")  # or one, with the gate's rows first
    activation: str | None = "act_fn"  # None if it calls torch's SiLU itself
    dropouts: Sequence[str] = ()
    down: str = "down_proj"

    def bind(self, binder: Binder, norm: RMSNorm | None, alpha: float | None) -> None:
        self.bind_gating(binder, norm=norm, split=Columns(gathers=len(self.gate_up) == 1))
        rows = Rows(is_gathered=len(self.gate_up) == 1)
        self._down = Projection(binder, self.down, alpha=alpha, split=rows)
        if self.gating.n != 2 * self._down.k:
            raise UnsupportedError("its projections do not fit together in size")
        self._fp8 = self._down.linear.joined_in_fp8(binder, self.gating, self._down)

    def bind_gating(self, binder: Binder, **options: Any) -> None:
        """All but `down_proj`, which may then be any module."""
        self.formula = binder[self.activation].bind(Activation).name if self.activation else "silu"
        self.gating = Projection(binder, *self.gate_up, activation=self.formula, **options)
        if len(set(self.gating.widths)) > 1:
            raise UnsupportedError("its gate and its up projection differ in size")

    def forward(self, launch: Launch, mlp: Any, x: torch.Tensor, norm: Any, residual: Any) -> Any:
        gating, down = self._fp8(x) if self._fp8 else (self.gating, self._down)
        gated = gating(launch, mlp, x, norm)
        if not gating.is_gated:
            gate, up = gated.chunk(2, dim=-1)
            gated = (getattr(mlp, self.activation) if self.activation else F.silu)(gate) * up
        return down(launch, mlp, gated, residual)

    def probe(self, mlp: Any) -> None:
        width = 2 * INTERMEDIATE // len(self.gate_up)
        linears = {name: probes.Linear(HIDDEN, width) for name in self.gate_up}
        others: dict[str, Any] = dict.fromkeys(self.dropouts, 0.0)
        others |= {name: probes.small(getattr(mlp, name)) for name in [self.activation] if name}
        others[self.down] = down = probes.Linear(INTERMEDIATE, HIDDEN)

        def formula(x: torch.Tensor) -> Any:
            gate, up = torch.cat([linear(x) for linear in linears.values()], -1).chunk(2, -1)
            return down(FORMULAS[self.formula](gate) * up)

        probes.compare(probes.small(mlp, **linears, **others), formula)
