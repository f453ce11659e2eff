"""In the place of the mixer, for a layer that has only a feed-forward."""

from typing import Any

import torch

from ..state import State
from . import Mixer, Settings


class NoMixer(Mixer):
    kind = "none"
    has_state = False

    def bind(self, *arguments: Any) -> None:
        """It stands for no module."""

    def settings(self, module: Any) -> Settings:
        return Settings()

    def tables(self, module: Any, settings: Any, rotary: Any, like: Any, positions: Any) -> Any:
        return []

    def new_state(self, sequences: int, slots: int, like: torch.Tensor) -> State:
        raise TypeError("a layer without a mixer has no state")

    def can_prefill(self, settings: Settings, tokens: int) -> bool:
        return True

    def project(self, launch: Any, module: Any, x: torch.Tensor, norm: Any) -> torch.Tensor:
        return x

    def mix(self, launch: Any, module: Any, projected: Any, state: Any, batch: Any) -> Any:
        return projected

    def output(self, launch: Any, module: Any, mixed: torch.Tensor, residual: Any) -> Any:
        return residual
