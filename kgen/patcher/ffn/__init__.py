"""What a layer does to each token on its own."""

from abc import ABC, abstractmethod
from typing import Any

import torch

from ..kernels import Launch
from ..norm import RMSNorm
from ..parts import Binder, Part


class FeedForward(Part, ABC):
    @abstractmethod
    def bind(self, binder: Binder, norm: RMSNorm | None, alpha: float | None) -> None:
        """Its kernels also do the work of any `norm`, and with `alpha` that of the residual add."""

    @abstractmethod
    def forward(
        self, launch: Launch, module: Any, x: torch.Tensor, norm: Any, residual: Any
    ) -> Any:
        """`residual + alpha * module(norm(x))`, where `norm` is a weight. Each may be None."""

    def idle_bytes(self, module: Any, tokens: int) -> float:
        return 0  # of its weights, which a step of this many tokens is not expected to read

    @abstractmethod
    def probe(self, module: Any) -> None: ...
