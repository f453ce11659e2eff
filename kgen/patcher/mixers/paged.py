"""What a mixer needs beyond its own part to serve a PagedBatch."""

import importlib
from abc import ABC, abstractmethod
from typing import Any

import torch

from ..errors import UnsupportedError
from ..kernels import Launch
from ..paged_batch import PagedBatch, Paging
from ..state import State
from . import Mixer, Settings


class Pages(State):
    """The first axis of each tensor counts pages. One that is not written yet may hold NaN."""

    def __init__(self, *tensors: torch.Tensor) -> None:
        self.tensors = tensors


class PagedMixer(ABC):
    """It stands in for a bound mixer in a layer, and is `Paged` in `paged_KIND.py`."""

    base: type[Mixer]  # whose `mix` it does the work of
    checks_at_once = False  # it takes a check of drafts by sequence, not as a row for each token

    def __init__(self, mixer: Any) -> None:
        self.mixer, self.project, self.output = mixer, mixer.project, mixer.output
        self.kernels: dict[str, str] = {}  # the use of each further request
        self.draft_kernels: dict[str, str] = {}  # and of those that only drafts need

    @abstractmethod
    def paging(self, settings: Settings) -> Paging: ...

    @abstractmethod
    def new_pages(self, count: int, like: torch.Tensor, undone: int) -> Pages:
        """A sequence may take back its last `undone` tokens, by going on from an earlier length."""

    @abstractmethod
    def mix(self, launch: Launch, module: Any, x: Any, pages: Pages, batch: PagedBatch) -> Any: ...

    @abstractmethod
    def unpaged(self, pages: Pages, table: Any, lengths: torch.Tensor, length: int) -> State:
        """As the mixer's own state, with each row padded on the left to `length`."""


def paged(mixer: Mixer) -> PagedMixer:
    kind: type[PagedMixer] = importlib.import_module(f"{__name__}_{mixer.kind}").Paged
    if type(mixer).mix is not kind.base.mix:
        raise UnsupportedError(f"its {type(mixer).__name__} has no paged form")
    return kind(mixer)
