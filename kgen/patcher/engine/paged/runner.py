"""The forward over packed prompts, and the step in a graph for each of a few sizes of batch."""

import copy
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch

from ...decoder import Decoder
from ...kernels import Launch, launcher
from ...mixers.paged import PagedMixer, paged
from ...paged_batch import PagedBatch, Paging
from ...state import State
from .. import Snapshot
from ..graphs import Graph, Pool

# The GEMMs change their tiles at these. Beyond them, a batch is padded to a multiple of 128.
_SIZES = (1, 2, 4, 8, 16, 32, 64, 96, 128, 160, 192, 256, 320, 384)


class Sequences(NamedTuple):
    """Those of one forward, as arrays on the host."""

    lengths: Any  # with the new tokens
    page_tables: Mapping[Paging, Any]


class _Step(NamedTuple):
    ids: torch.Tensor
    joined: Any  # on the host
    arrays: list[Any]  # its parts
    indices: torch.Tensor  # its copy on the device, whose parts the batch has
    batch: PagedBatch
    graph: Graph


class PagedDecoder:
    """A bound decoder with paged mixers. Like that, it holds no module."""

    def __init__(self, decoder: Decoder) -> None:
        self.source, self.decoder = decoder, copy.copy(decoder)
        mixers = [paged(layer.mixer) for layer in decoder.layers]
        self.mixers: list[PagedMixer] = [each for each in mixers if each.mixer.has_state]
        self.decoder.layers = [copy.copy(layer) for layer in decoder.layers]
        for layer, mixer in zip(self.decoder.layers, mixers, strict=True):
            layer.mixer = mixer  # type: ignore[assignment]
        self.kernels = {wanted: use for each in mixers for wanted, use in each.kernels.items()}
        self.draft_kernels = {w: use for each in mixers for w, use in each.draft_kernels.items()}
        self.compiled: set[tuple[object, ...]] = set()  # the steps that have run once


class Runner:
    """Its graphs hold the addresses of the weights and of these states."""

    def __init__(self, states: Sequence[State], pool: Pool | None, compiled: set[Any]) -> None:
        self.states, self._pool, self._compiled = states, pool, compiled
        self._steps: dict[tuple[int, ...], _Step] = {}

    def release_graphs(self) -> None:
        while self._steps:
            self._steps.popitem()[1].graph.release()

    def prefill(
        self,
        model: Snapshot,
        ids: torch.Tensor,
        sequences: Sequences,
        counts: Any,
        lasts: Any,
        calls: Counter[str],
    ) -> torch.Tensor:
        """The hidden states at `lasts`, or of all. Each sequence has `counts` new tokens."""
        starts, rows = np.r_[0, np.cumsum(counts)], np.repeat(np.arange(len(counts)), counts)
        positions = np.arange(len(rows)) + (sequences.lengths - starts[1:])[rows]
        lasts = np.arange(len(rows)) if lasts is None else lasts
        arrays = [sequences.lengths, positions, rows, starts, lasts]
        arrays += sequences.page_tables.values()
        views = _views(to_device(_joined(arrays), ids.device), arrays)
        tables = dict(zip(sequences.page_tables, views[5:], strict=True))
        is_even = (np.r_[counts, sequences.lengths] == counts[0]).all()
        batch = PagedBatch(tables, *views[:5], int(counts[0]) * bool(is_even))  # type: ignore[call-arg]
        batch = batch._replace(host_lengths=sequences.lengths)
        return Graph(None).run(partial(self._forward, model, ids, batch), model.kernels, calls)

    def step(self, model: Snapshot, ids: Any, sequences: Sequences, calls: Counter[str]) -> Any:
        """The hidden states after one more token of each. They last until the next step."""
        size = next((size for size in _SIZES if size >= len(ids)), -(-len(ids) // 128) * 128)
        if self._pool is None:
            size = len(ids)
        elif (model.dtype, size) not in self._compiled:
            self._compile_below(model, size, sequences)
        return self._run(model, ids, sequences, size, calls)

    def _compile_below(self, model: Snapshot, size: int, sequences: Sequences) -> None:
        """Now, so that no later call stops for the compiler each time that rows leave."""
        tables = {paging: table[:0] for paging, table in sequences.page_tables.items()}
        none, ids = Sequences(sequences.lengths[:0], tables), model.like.new_zeros(0).long()
        for smaller in (*_SIZES, *range(512, size, 128)):
            if smaller < size and (model.dtype, smaller) not in self._compiled:
                self._run(model, ids, none, smaller, Counter())
                logits(model, model.like.new_zeros(smaller, model.decoder.head.k), Counter())
                self._compiled.add((model.dtype, smaller))
        self._compiled.add((model.dtype, size))

    def _run(self, model: Snapshot, ids: Any, sequences: Sequences, size: int, calls: Any) -> Any:
        (lengths, tables), rows = sequences, len(sequences.lengths)
        key = (size, *(table.shape[1] for table in tables.values()))
        step = self._steps[key] = self._steps.get(key) or self._new_step(ids, tables, size)
        step.arrays[0][:rows], step.arrays[0][rows:] = lengths, 0
        step.arrays[1][:rows] = lengths - 1
        for own, table in zip(step.arrays[3:], tables.values(), strict=True):
            own[:rows], own[rows:] = table, -1
        step.indices.copy_(_staged(step.joined, ids.device), non_blocking=True)
        # A failed draw is -1, and is reported later.
        torch.clamp(ids.long(), min=0, out=step.ids[:rows])
        forward = partial(self._forward, model, step.ids, step.batch)
        return step.graph.run(forward, model.kernels, calls)[:rows]

    def _new_step(self, ids: torch.Tensor, tables: Mapping[Paging, Any], size: int) -> _Step:
        arrays = [np.arange(size)] * 3 + [np.zeros((size, t.shape[1])) for t in tables.values()]
        joined = _joined(arrays)
        views = _views(indices := ids.new_empty(len(joined), dtype=torch.int32), arrays)
        batch = PagedBatch(dict(zip(tables, views[3:], strict=True)), *views[:3])
        ids = ids.new_zeros(size, dtype=torch.int64)
        return _Step(ids, joined, _views(joined, arrays), indices, batch, Graph(self._pool))

    def _forward(self, model: Snapshot, ids: Any, batch: PagedBatch, launch: Launch) -> Any:
        batch = with_tables(model, batch)
        return model.decoder.forward(launch, model.module, ids, self.states, batch)


def with_tables(model: Snapshot, batch: PagedBatch) -> PagedBatch:
    axes, tables = model.decoder.position_axes, {}
    positions = batch.positions.expand(*[axes] * (axes > 1), 1, -1)
    rotary, like = model.rotary, model.embedding.weight
    for key, (mixer, module, settings) in {m[2].positions: m for m in model.mixers}.items():
        found = mixer.tables(module, settings, rotary, like, positions)
        tables[key] = [values[0].float().contiguous() for values in found]
    return batch._replace(tables=tables)


def logits(model: Snapshot, hidden: torch.Tensor, calls: Counter[str]) -> torch.Tensor:
    """Outside the graphs, or each of them would keep its own."""
    launch = launcher(model.kernels, lambda name: calls.update([name]))
    return model.decoder.logits(launch, model.module, hidden)


def to_device(array: Any, device: torch.device) -> torch.Tensor:
    """Without waiting for the GPU."""
    return _staged(array, device).to(device, non_blocking=True)


def _staged(array: Any, device: torch.device) -> torch.Tensor:
    tensor = torch.from_numpy(array)
    return tensor.pin_memory() if device.type == "cuda" else tensor.clone()


def _joined(arrays: Sequence[Any]) -> Any:
    """So that one copy moves them all."""
    joined = np.zeros(sum(_aligned(each.size) for each in arrays), np.int32)
    for view, each in zip(_views(joined, arrays), arrays, strict=True):
        view[:] = each
    return joined


def _views(joined: Any, arrays: Sequence[Any]) -> list[Any]:
    starts = accumulate((_aligned(each.size) for each in arrays), initial=0)
    return [
        joined[at : at + a.size].reshape(a.shape) for at, a in zip(starts, arrays, strict=False)
    ]


def _aligned(size: int) -> int:
    """To 16 bytes, as kernels prefer."""
    return -(-size // 4) * 4
