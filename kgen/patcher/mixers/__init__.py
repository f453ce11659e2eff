"""What lets a layer's tokens see one another."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

from ..batch import Batch
from ..kernels import Launch
from ..norm import RMSNorm
from ..parts import Binder, Part
from ..state import State


class Settings(NamedTuple):
    """What a mixer reads from its module for each call, and a captured graph relies on."""

    window: int = 0  # the tokens that one can see, or 0 for all
    positions: Hashable = None  # layers with an equal one share their tables
    soft_cap: float = 0.0


class Mixer(Part, ABC):
    kind: str  # the folder of `hf` that fits it to transformers' calls and caches
    has_state = True  # of its own, and so a layer in transformers' cache
    cached_per_token = 0  # the numbers that its state grows by
    state_bytes = 0  # of a sequence's state that does not grow

    @abstractmethod
    def bind(self, binder: Binder, norm: RMSNorm | None, alpha: float | None) -> None:
        """As for a feed-forward."""

    @abstractmethod
    def settings(self, module: Any) -> Settings: ...

    @abstractmethod
    def tables(self, module: Any, settings: Any, rotary: Any, like: Any, positions: Any) -> Any:
        """What it needs for each of these positions. `rotary` is the model's rotary embedding."""

    @abstractmethod
    def new_state(self, sequences: int, slots: int, like: torch.Tensor) -> State: ...

    @abstractmethod
    def can_prefill(self, settings: Settings, tokens: int) -> bool:
        """Whether `mix` takes this many tokens of sequences that have no past."""

    @abstractmethod
    def project(self, launch: Launch, module: Any, x: torch.Tensor, norm: Any) -> torch.Tensor: ...

    @abstractmethod
    def mix(self, launch: Launch, module: Any, projected: Any, state: Any, batch: Batch) -> Any:
        """It also adds the batch's tokens to the state."""

    @abstractmethod
    def output(self, launch: Launch, module: Any, mixed: torch.Tensor, residual: Any) -> Any: ...
