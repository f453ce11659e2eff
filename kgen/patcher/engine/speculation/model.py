"""A model with pages for the rows of one call, whose lengths only the device has to know.

A row takes tokens back by going on from an earlier length. Pages behind a window are freed only as
far as the host knows that the row has got, and a recurrent state has a copy for each recent token.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from ...kernels import Launch
from ...paged_batch import WHOLE, PagedBatch, Paging
from .. import Snapshot
from ..paged import runner, scheduler
from ..paged.memory import Memory
from ..paged.runner import PagedDecoder
from ..paged.table import PageTable
from .workspace import Workspace

_FIRST_ROOM = 512  # new tokens of each row for which there are pages at first
_FIRST_ENTRIES = 32


class PagedModel:
    def __init__(
        self, name: str, model: Snapshot, paged: PagedDecoder, workspace: Workspace, undone: int
    ) -> None:
        if name not in workspace.memories:
            workspace.memories[name] = Memory(model, paged, None, None, undone)
        self.model, self.memory = model, workspace.memories[name]
        self._name, self._workspace = name, workspace
        self.tables: dict[Paging, PageTable] = {}
        self.page_tables: dict[Paging, torch.Tensor] = {}  # on the device
        self._sent: dict[Paging, Any] = {}
        layers: Any = paged.decoder.layers
        self._repeats_tables = not all(layer.mixer.checks_at_once for layer in layers)

    def open(self, lengths: Any) -> None:
        """For prompts of these lengths."""
        in_chunk, wanted = min(scheduler.CHUNK, int(lengths.sum())), {}
        self._spare = scheduler.working_bytes(self.model, in_chunk, len(lengths))
        for paging, count in self.memory.counts.items():
            entries = 1 if paging.size == WHOLE else _FIRST_ENTRIES
            self.tables[paging] = PageTable(paging, len(lengths), entries, count)
            wanted[paging] = sum(scheduler.most_pages(paging, n + _FIRST_ROOM) for n in lengths)
            wanted[paging] += in_chunk // paging.size * (0 < paging.window < lengths.max())
        self._grow(wanted, {})

    def reserve(self, starts: Any, ends: Any) -> None:
        """For each row's tokens from its start to its end. It never goes back before its start."""
        for paging, table in self.tables.items():
            for row in np.flatnonzero(starts < ends).tolist():
                while not table.reserve(row, max(int(starts[row]), 0), int(ends[row])):
                    self._grow({paging: 2 * table.count + 1}, {paging: table.count + 1})

    def send_tables(self) -> None:
        for paging, table in self.tables.items():
            if not np.array_equal(entries := table.entries, self._sent.get(paging, ())):
                own = self._workspace.tensor((self._name, paging), torch.int32, *entries.shape)
                own[:, : entries.shape[1]] = runner.to_device(entries, own.device)
                self.page_tables[paging], self._sent[paging] = own, entries.copy()

    def prefill(self, inputs: Any, starts: Any, ends: Any, calls: Counter[str], whole: bool) -> Any:
        """The hidden states of those tokens, or unless `whole`, only of each row's last."""
        self.reserve(starts, ends)
        rows = np.flatnonzero(starts < ends)
        tables = {paging: table.entries[rows] for paging, table in self.tables.items()}
        counts, sequences = (ends - starts)[rows], runner.Sequences(ends[rows], tables)
        lasts = None if whole else counts.cumsum() - 1
        return self.memory.runner.prefill(self.model, inputs, sequences, counts, lasts, calls)

    def forward(self, launch: Launch, inputs: torch.Tensor, firsts: torch.Tensor) -> Any:
        """`inputs` are `[tokens, rows, ...]`. `firsts` has each row's length with its first."""
        batch = runner.with_tables(self.model, self.batch(firsts, len(inputs)))
        decoder, module, inputs = self.model.decoder, self.model.module, inputs.flatten(0, 1)
        hidden = decoder.forward(launch, module, inputs, self.memory.states, batch)
        return hidden.unflatten(0, (-1, len(firsts)))

    def logits(self, launch: Launch, hidden: torch.Tensor) -> torch.Tensor:
        return self.model.decoder.logits(launch, self.model.module, hidden)

    def batch(self, firsts: torch.Tensor, tokens: int) -> PagedBatch:
        rows = len(firsts)
        order = self._workspace.arange(tokens * rows, torch.int32)
        lengths = order.new_empty(tokens, -(-rows // 4) * 4)[:, :rows]  # aligned to 16 bytes
        torch.add(firsts, order[:tokens, None], out=lengths)
        tables, steps = self.page_tables, [*lengths] if tokens > 1 else []
        if steps and self._repeats_tables:
            tables = {paging: table.repeat(tokens, 1) for paging, table in tables.items()}
        lengths = lengths.clamp(min=0).flatten()
        return PagedBatch(tables, lengths, (lengths - 1).clamp_(min=0), order, steps=steps)

    def _grow(self, wanted: dict[Paging, int], least: dict[Paging, int]) -> None:
        self.memory.grow(self.model, wanted, least, self._spare)
        for paging, table in self.tables.items():
            if added := self.memory.counts[paging] - table.count:
                table.add_pages(added)
                self._workspace.release_graphs()


def chunks(starts: Any, ends: Any) -> Iterator[tuple[Any, Any]]:
    """Each row's span of tokens in each forward of a prefill."""
    while (left := np.maximum(ends - starts, 0)).any():
        room = np.maximum(scheduler.CHUNK - (left.cumsum() - left), 0)
        yield starts, (starts := starts + np.minimum(left, room))


def packed(tokens: torch.Tensor, starts: Sequence[int], ends: Sequence[int]) -> torch.Tensor:
    return torch.cat([row[a:b] for row, a, b in zip(tokens, starts, ends, strict=True) if a < b])
