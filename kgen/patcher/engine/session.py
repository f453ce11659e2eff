"""A decoder's prefill and its steps, on memory of their own so that graphs can replay them."""

from collections import Counter
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from .. import rope
from ..batch import Batch, Past
from ..kernels import Launch
from ..state import State
from ..state.padding import Padding
from . import Snapshot
from .graphs import Graph, Pool

_STEPS = 256  # for which the tables have room
_ROUND_TOKENS = 64  # a captured prefill is padded to a multiple of this
_MOST_CAPTURED = 1024  # tokens in all its rows


class _Forward(NamedTuple):
    ids: torch.Tensor
    batch: Batch
    graph: Graph


class Session:
    """It holds no weights. Its `key` says where they lay, and all else that its graphs rely on."""

    def __init__(
        self, model: Snapshot, rows: int, capacity: int, key: object, pool: Pool | None = None
    ) -> None:
        self.capacity, self.key, self.pool = capacity, key, pool_for(model, pool)
        zeros, windows = model.like.new_zeros, {settings.window for *_, settings in model.mixers}
        self._starts = {window: zeros(rows, dtype=torch.int32) for window in windows}
        self._counters = zeros(2, rows, dtype=torch.int32)  # lengths, and entries of the tables
        self._first_entries = torch.arange(rows, device=model.like.device) * _STEPS
        batch = Batch(rows, 1, {}, Past(self._counters[0], self._starts, self._counters[1]))
        self._step = _Forward(zeros(rows, dtype=torch.int64), batch, Graph(self.pool))
        self._prefills: dict[int, _Forward] = {}
        self._rope_has_state = rope.has_state(model.rotary)
        self.states: list[State] = []  # whoever has the tokens so far makes and fills them
        self.padding: Padding | None = None
        self.length = self._entries_left = 0

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for state in self.states for tensor in state.tensors)

    @property
    def can_undo_step(self) -> bool:
        """Whether the next step would change nothing outside this session."""
        return self._entries_left > 0 or not self._rope_has_state

    @property
    def replays_step(self) -> bool:
        """Whether the next step would run without looking at the model's modules."""
        return self._step.graph.is_captured

    def start(self, length: int, padding: Padding | None, positions: torch.Tensor) -> None:
        """After `length` tokens. `positions` are those of the first step, as `[..., rows, 1]`."""
        self.length, self.padding, self._positions = length, padding, positions
        self._entries_left = 0
        for window, starts in self._starts.items():
            starts[:] = 0 if padding is None else padding.starts(length + 1, window)

    def release(self) -> None:
        """Free its graphs and its states now, even if a traceback still refers to it."""
        for forward in (self._step, *self._prefills.values()):
            forward.graph.release()
        self.states = []

    def prefill(
        self, model: Snapshot, ids: torch.Tensor, positions: torch.Tensor, calls: Counter[str]
    ) -> torch.Tensor:
        """The logits after prompts without padding, which go into the empty states."""
        rows, tokens = ids.shape
        padded = -(-tokens // _ROUND_TOKENS) * _ROUND_TOKENS
        if self.pool is None or rows * padded > _MOST_CAPTURED:
            batch = Batch(rows, tokens, {}, counts=ids.new_full((rows,), tokens, dtype=torch.int32))
            forward = _Forward(ids.flatten(), batch, Graph(None))
        else:
            forward = self._padded_prefill(ids, padded)
        _fill_tables(model, forward.batch, positions, forward.batch.tokens)
        logits = self._run(model, forward, calls)
        self.length = tokens
        return logits

    def step(self, model: Snapshot, ids: torch.Tensor, left: int, calls: Counter[str]) -> Any:
        """The logits after these tokens, which last until the next step. `left` may follow."""
        if self._entries_left == 0:
            first = self._positions
            count = rope.steps_alike(model.rotary, first, min(max(left, 1), _STEPS))
            positions = first + torch.arange(count, device=first.device)
            _fill_tables(model, self._step.batch, positions, _STEPS)
            self._positions, self._entries_left = first + count, count
            self._counters[0], self._counters[1] = self.length, self._first_entries - 1
        for window, starts in self._starts.items():
            if self.padding and self.padding.moves_start(self.length + 1, window):
                starts.copy_(self.padding.starts(self.length + 1, window))
        torch.clamp(ids, min=0, out=self._step.ids)  # a failed draw is -1, and is reported later
        logits = self._run(model, self._step, calls)
        self.length, self._entries_left = self.length + 1, self._entries_left - 1
        return logits

    def _padded_prefill(self, ids: torch.Tensor, padded: int) -> _Forward:
        (rows, tokens), zeros = ids.shape, partial(ids.new_zeros, dtype=torch.int64)
        if padded not in self._prefills:
            batch = Batch(rows, padded, {}, None, zeros(rows).int(), zeros(_ROUND_TOKENS).bool())
            self._prefills[padded] = _Forward(zeros(rows * padded), batch, Graph(self.pool))
        forward: Any = self._prefills[padded]
        forward.ids.zero_().view(rows, padded)[:, :tokens] = ids
        forward.batch.counts.fill_(tokens)
        forward.batch.is_padding.fill_(True)[: tokens + _ROUND_TOKENS - padded] = False
        return self._prefills[padded]

    def _run(self, model: Snapshot, forward: _Forward, calls: Counter[str]) -> torch.Tensor:
        return forward.graph.run(partial(self._forward, model, forward), model.kernels, calls)

    def _forward(self, model: Snapshot, forward: _Forward, launch: Launch) -> torch.Tensor:
        if forward is self._step:
            self._counters.add_(1)  # mixers read these early, but the embedding settles them
        x = model.decoder.forward(launch, model.module, forward.ids, self.states, forward.batch)
        return model.decoder.logits(launch, model.module, x)


def _fill_tables(model: Snapshot, batch: Batch, positions: torch.Tensor, room: int) -> None:
    """Each row may be at any position. Tables are made once, since a graph goes on reading them."""
    for key, (mixer, module, settings) in {m[2].positions: m for m in model.mixers}.items():
        found = mixer.tables(module, settings, model.rotary, model.like, positions)
        if key not in batch.tables:
            shapes = ((batch.sequences, room, *values.shape[2:]) for values in found)
            batch.tables[key] = [model.like.new_zeros(s, dtype=torch.float32) for s in shapes]
        elif found and batch.past is None:  # so that no earlier prompt's values reach the padding
            torch._foreach_zero_(batch.tables[key])
        for table, values in zip(batch.tables[key], found, strict=True):
            table[:, : values.shape[1]] = values


def pool_for(model: Snapshot, last: Pool | None) -> Pool | None:
    """None where nothing can be captured. Of the back ends, only NCCL runs within a graph."""
    like, group = model.like, model.group
    if not like.is_cuda or (group is not None and "nccl" not in dist.get_backend(group)):
        return None
    return last if last and last.device == like.device else Pool(like.device)
