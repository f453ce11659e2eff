"""The pages of all layers on the device: how many there are, and how they grow."""

import math
from collections import Counter
from collections.abc import Mapping

import numpy as np
import torch

from ...mixers.paged import Pages
from ...paged_batch import Paging
from .. import Snapshot
from ..graphs import Pool
from .runner import PagedDecoder, Runner, to_device


class Memory:
    """Like a Session, it holds no weights, and its `key` says all that its graphs rely on."""

    def __init__(
        self, model: Snapshot, paged: PagedDecoder, key: object, pool: Pool | None, undone: int = 0
    ) -> None:
        self.key, self.pool = key, pool
        pairs = zip(paged.mixers, model.mixers, strict=True)
        self.pagings = [mixer.paging(settings) for mixer, (*_, settings) in pairs]
        self.states = [mixer.new_pages(0, model.like, undone) for mixer in paged.mixers]
        self.counts, self.page_bytes = dict.fromkeys(self.pagings, 0), Counter[Paging]()
        for paging, state in zip(self.pagings, self.states, strict=True):
            sizes = (math.prod(each.shape[1:]) * each.itemsize for each in state.tensors)
            self.page_bytes[paging] += sum(sizes)
        self.runner = Runner(self.states, pool, paged.compiled)

    @property
    def nbytes(self) -> int:
        return sum(self.page_bytes[paging] * count for paging, count in self.counts.items())

    def release(self) -> None:
        """Free its graphs and its pages now, even if a traceback still refers to it."""
        self.runner.release_graphs()
        for state in self.states:
            state.tensors = ()

    def grow(
        self, model: Snapshot, wanted: Mapping[Paging, int], least: Mapping[Paging, int], spare: int
    ) -> None:
        """To `wanted` pages, or as far as leaves `spare` bytes free, but at least to `least`."""
        lacking = {paging: max(count - self.counts[paging], 0) for paging, count in wanted.items()}
        if not (needed := sum(self.page_bytes[paging] * n for paging, n in lacking.items())):
            return
        # A layer's old pages stay until they are copied. All ranks must decide alike.
        moving = max(tensor.nbytes for state in self.states for tensor in state.tensors)
        free = -model.largest([spare + 2 * moving - free_bytes(model.like.device)])[0]
        for paging, count in lacking.items():
            count = self.counts[paging] + int(count * min(max(free, 0) / needed, 1))
            self._resize(paging, max(count, least.get(paging, 0)))

    def copy(self, paging: Paging, copies: Mapping[int, int]) -> None:
        """Into each key's page, from its value's."""
        states = self._states_of(paging)
        pairs = np.array([[*copies], [*copies.values()]])
        targets, sources = to_device(pairs, states[0].tensors[0].device)
        for tensor in (tensor for state in states for tensor in state.tensors):
            tensor.index_copy_(0, targets, tensor.index_select(0, sources))

    def _states_of(self, paging: Paging) -> list[Pages]:
        return [s for own, s in zip(self.pagings, self.states, strict=True) if own == paging]

    def _resize(self, paging: Paging, count: int) -> None:
        if count <= self.counts[paging]:
            return
        self.runner.release_graphs()
        for state in self._states_of(paging):
            state.tensors = tuple(_extended(tensor, count) for tensor in state.tensors)
        self.counts[paging] = count


def free_bytes(device: torch.device) -> int:
    """With what torch has cached and could give back, and within any limit set for the process."""
    if device.type != "cuda":
        return 2**62
    (free, total), found = torch.cuda.mem_get_info(device), torch.cuda.memory_stats(device)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
    held = found["active_bytes.all.current"] + found["inactive_split_bytes.all.current"]
    return int(min(free + found["reserved_bytes.all.current"], allowed) - held)


def _extended(tensor: torch.Tensor, count: int) -> torch.Tensor:
    extended = tensor.new_empty(count, *tensor.shape[1:])
    extended[: len(tensor)] = tensor
    return extended
