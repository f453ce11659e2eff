"""An RMSNorm. Within a layer, the kernel of a neighbour does its work."""

from dataclasses import dataclass
from typing import Any

import torch

from . import probes
from .errors import UnsupportedError
from .kernels import Entry
from .parts import Binder, Part, tensor


@dataclass
class RMSNorm(Part):
    weight_offset: int = 0  # Gemma's scale by 1 + weight
    rounds_last: bool = False  # it rounds once, after the weight. Llama's also round before it
    eps_name: str = "variance_epsilon"

    def bind(self, binder: Binder, has_weight: bool = True) -> None:
        if (tensor(binder.module, "weight") is not None) != has_weight:
            raise UnsupportedError(f"its norm has {'no' if has_weight else 'a'} weight")
        if self.eps_name == RMSNorm.eps_name and not hasattr(binder.module, self.eps_name):
            self.eps_name = "eps"  # as older releases name it in some models
        self.width = len(binder.module.weight) if has_weight else probes.HIDDEN
        self.eps, self._has_weight = getattr(binder.module, self.eps_name), has_weight
        self._plain = {"family": "rmsnorm", "hidden_size": self.width, **self.parameters}
        binder.claim(self.eps_name, "with_scale", weights=["weight"])

    @property
    def parameters(self) -> Entry:
        """Of any kernel that does its work."""
        return {"eps": self.eps} | ({"weight_offset": 1} if self.weight_offset else {})

    @property
    def entry(self) -> Entry:
        """Of a kernel of its own, which also rounds as it does."""
        return self._plain | ({} if self.rounds_last else {"rounding": "llama"})

    def then(self, epilogue: str) -> Entry:
        return self._plain | {"epilogue": epilogue}

    def out_dtype(self, x: torch.Tensor, weight: torch.Tensor) -> torch.dtype:
        return x.dtype if self.rounds_last or weight.dtype == x.dtype else torch.float32

    def probe(self, module: Any) -> None:
        """Some rows are so small that eps matters, some would reach a clamp, and no mean is 0."""
        scales = torch.tensor([max(self.eps, 1e-12) ** 0.5, 1.0, 1e4], dtype=torch.float64)
        x = ((probes.random(3, 2, 4, self.width) + 0.5) * scales.view(3, 1, 1, 1)).bfloat16()
        weight = probes.random(self.width).bfloat16() ** self._has_weight
        sizes = {name: value for name, value in vars(module).items() if type(value) is int}
        got = probes.small(module, weight=weight, **sizes)(x.clone())
        rows = x.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + self.eps)
        rows = rows if self.rounds_last else rows.bfloat16().float()
        expected = (rows * (weight.float() + self.weight_offset)).bfloat16()
        if (got.shape, got.dtype) != (x.shape, x.dtype) or (got != expected).float().mean() >= 0.01:
            raise probes.MismatchError("its result differs")
