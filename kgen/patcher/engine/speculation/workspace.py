"""The graphs of speculative decoding, and all that they read besides the weights."""

from collections import defaultdict
from collections.abc import Hashable
from functools import partial

import torch
import torch.nn.functional as F

from ..graphs import Graph, Pool
from ..paged.memory import Memory


class Workspace:
    """Like a Session, it may stay for the next call that has the same `key`."""

    def __init__(self, key: object, pool: Pool | None, device: torch.device) -> None:
        self.key, self.pool, self.device = key, pool, device
        self.memories: dict[str, Memory] = {}
        self.graphs: dict[Hashable, Graph] = defaultdict(partial(Graph, pool))
        self._tensors: dict[Hashable, torch.Tensor] = {}

    @property
    def nbytes(self) -> int:
        pages = sum(memory.nbytes for memory in self.memories.values())
        return pages + sum(tensor.nbytes for tensor in self._tensors.values())

    def tensor(self, name: Hashable, dtype: torch.dtype, *shape: int) -> torch.Tensor:
        """The same one each time, unless its last axis has to grow, which voids the graphs."""
        if (found := self._tensors.get(name)) is None:
            found = torch.zeros(shape, dtype=dtype, device=self.device)
        elif found.shape[-1] < shape[-1]:
            self.release_graphs()
            found = F.pad(found, (0, shape[-1] - found.shape[-1]))
        self._tensors[name] = found
        return found

    def arange(self, count: int, dtype: torch.dtype = torch.int64) -> torch.Tensor:
        """Made in a graph's first, eager run, so that its replays launch nothing for it."""
        if (name := ("arange", count, dtype)) not in self._tensors:
            self._tensors[name] = torch.arange(count, dtype=dtype, device=self.device)
        return self._tensors[name]

    def release_graphs(self) -> None:
        while self.graphs:
            self.graphs.popitem()[1].release()

    def release(self) -> None:
        """Now, even if a traceback still refers to it."""
        self.release_graphs()
        self._tensors.clear()
        while self.memories:
            self.memories.popitem()[1].release()
