"""Which of a call's rows have pages and run. A row that has to give them up is prefilled again."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ...paged_batch import WHOLE, Paging
from .. import Snapshot, store
from . import runner
from .memory import Memory
from .table import PageTable

CHUNK = 8192  # the most tokens in one forward
_ROUND_CHUNK = 256
_FIRST_ROOM = 128  # new tokens of each row for which there are pages at first
_TABLE_ROOM = 4096  # and for which its table has entries
_FEWEST_ENTRIES = 16  # a narrower table would give attention other splits, and other code
_SPARE_SHARE = 1 / 16  # of the weights: so much may go to further pages at once
_SAMPLER_BYTES = 16  # for each logit


class Logits(NamedTuple):
    rows: Any  # of the call
    indices: torch.Tensor  # the same on the device
    values: torch.Tensor


class _Piece(NamedTuple):
    """Of a prompt, in one forward."""

    rows: Sequence[int]  # all that have this prompt
    tokens: Any
    end: int
    is_last: bool


class Scheduler:
    def __init__(
        self,
        model: Snapshot,
        memory: Memory,
        prompts: Sequence[Any],
        steps: int,
        calls: Counter[str],
    ) -> None:
        """Up to `steps` more tokens will follow each prompt through the model."""
        self.model, self._memory, self._calls = model, memory, calls
        self.lengths = np.zeros(len(prompts), np.int32)  # of a row that runs, and 0 of any other
        self._ends = np.array([len(prompt) + steps for prompt in prompts])
        self.running = np.zeros(0, np.int64)
        self._indices: torch.Tensor | None = None  # those on the device
        self._is_full: set[Paging] = set()
        self._spare = working_bytes(model, min(CHUNK, int(self._ends.sum())), len(prompts))

        longest = max(map(len, prompts))
        wanted = {paging: self._first_count(paging, prompts, steps) for paging in memory.counts}
        least = {
            p: most_pages(p, longest + 1) + most_pages(p, min(CHUNK, longest)) * bool(p.window)
            for p in wanted
        }
        memory.grow(model, wanted, least, self._spare)
        self.tables = {}
        for paging, count in memory.counts.items():
            entries = 1 << (-(-(longest + min(steps, _TABLE_ROOM)) // paging.size) - 1).bit_length()
            entries = max(entries, _FEWEST_ENTRIES) if paging.size < WHOLE else entries
            self.tables[paging] = PageTable(paging, len(prompts), entries, count)

    def release(self, rows: Iterable[int]) -> None:
        for row in rows:
            self._set_length([row], 0)
            for table in self.tables.values():
                table.release(row)

    def has_room(self) -> bool:
        """Whether the next step needs no more pages than are free."""
        rows = self.running
        short = (table for table in self.tables.values() if len(table.free) < len(rows))
        return all(t.lacking(rows, self.lengths[rows]).sum() <= len(t.free) for t in short)

    def advance(self, tokens: torch.Tensor, waiting: Mapping[int, Any]) -> Logits | None:
        """A step of the rows that run, and a prefill of those that wait, as far as pages last.

        `tokens` has the newest of each row, and `waiting` all of some. None if no row could run.
        """
        self._reserve_step()
        rows, hidden = [], []
        if len(stepped := self.running):
            self.lengths[stepped] += 1
            ids = tokens.index_select(0, self._on_device())
            found = self._memory.runner.step(self.model, ids, self._sequences(stepped), self._calls)
            rows, hidden = stepped.tolist(), [found]
        sources = [*range(len(rows))]
        for shared, found in self._admit(waiting) if waiting else ():
            sources += [sum(map(len, hidden)) + i for i, each in enumerate(shared) for _ in each]
            rows += [row for each in shared for row in each]
            hidden.append(found)
        if not rows:
            return None
        if len(rows) > len(stepped):
            places = dict(zip(rows, sources, strict=True))
            order = runner.to_device(
                np.array([places[row] for row in self.running.tolist()]), tokens.device
            )
            hidden = [torch.cat(hidden)[order]]
        return Logits(
            self.running, self._on_device(), runner.logits(self.model, hidden[0], self._calls)
        )

    def _reserve_step(self) -> None:
        """The shortest rows give way, since they are the quickest to prefill again."""
        for table in self.tables.values():
            rows = self.running
            for row in rows[table.lacking(rows, self.lengths[rows])]:
                while (n := int(self.lengths[row])) and not self._reserve(table, row, n, n + 1):
                    self.release(self.running[-1:])

    def _admit(self, waiting: Mapping[int, Any]) -> Iterable[tuple[list[Sequence[int]], Any]]:
        """For each forward, the rows of each prompt that ends in it, and its last hidden state."""
        alike, pieces = defaultdict(list), list[_Piece]()
        for row, prompt in waiting.items():
            alike[prompt.tobytes()].append(row)
        room = chunk = _even_chunk(sum(len(waiting[rows[0]]) for rows in alike.values()))
        for rows in alike.values():
            prompt, start = waiting[rows[0]], 0
            if not self._fits(len(prompt), len(self.running) + sum(len(p.rows) for p in pieces)):
                break
            while start < len(prompt):
                end = min(start + room, len(prompt))
                if not all(self._reserve(t, rows[0], start, end) for t in self.tables.values()):
                    break
                pieces.append(_Piece(rows, prompt[start:end], end, end == len(prompt)))
                start, room = end, room - (end - start)
                if room == 0:
                    yield self._prefill(pieces)
                    pieces, room = [], chunk
            if start < len(prompt):
                self.release(rows[:1])
                break
        if pieces:
            yield self._prefill(pieces)

    def _fits(self, length: int, others: int) -> bool:
        """Whether a prompt leaves a page for each other row, which would soon evict it."""
        for table in self.tables.values() if others else ():
            needed = most_pages(table.paging, length) + others * (table.paging.size < WHOLE)
            while len(table.free) < needed and self._grow(table):
                pass
            if len(table.free) < needed and table.paging in self._is_full:
                return False
        return True

    def _prefill(self, pieces: Sequence[_Piece]) -> tuple[list[Sequence[int]], Any]:
        firsts, counts = [p.rows[0] for p in pieces], np.array([len(p.tokens) for p in pieces])
        ids = runner.to_device(np.concatenate([p.tokens for p in pieces]), self.model.like.device)
        lasts = (np.cumsum(counts) - 1)[[piece.is_last for piece in pieces]]
        sequences = self._sequences(firsts)._replace(lengths=np.array([p.end for p in pieces]))
        found = self._memory.runner.prefill(self.model, ids, sequences, counts, lasts, self._calls)
        for rows, _, end, is_last in pieces:
            for table in self.tables.values():
                table.trim(rows[0], end)
                for row in rows[1:] if is_last else ():
                    table.share(rows[0], row)
            if is_last:
                self._set_length(rows, end)
        return [piece.rows for piece in pieces if piece.is_last], found

    def _sequences(self, rows: Any) -> runner.Sequences:
        """For a forward that is about to run, so the copies that it needs are made now."""
        for paging, table in self.tables.items():
            if table.copies:
                self._memory.copy(paging, table.copies)
                table.copies = {}
        tables = {paging: table.entries[rows] for paging, table in self.tables.items()}
        return runner.Sequences(self.lengths[rows], tables)

    def _set_length(self, rows: Sequence[int], length: int) -> None:
        self.lengths[rows] = length
        # The longest come first, so that attention ends with short programs.
        order = np.argsort(-self.lengths, kind="stable")
        self.running, self._indices = order[: np.count_nonzero(self.lengths)], None

    def _on_device(self) -> torch.Tensor:
        if self._indices is None:
            self._indices = runner.to_device(self.running, self.model.like.device)
        return self._indices

    def _reserve(self, table: PageTable, row: int, start: int, end: int) -> bool:
        while not table.reserve(row, start, end):
            if not self._grow(table):
                return False
        return True

    def _grow(self, table: PageTable) -> bool:
        """To twice as many pages, but no more than all rows could ever need."""
        paging, memory = table.paging, self._memory
        wanted = min(2 * table.count, int((-(-self._ends // paging.size)).sum()))
        if wanted <= table.count or paging in self._is_full:
            return False
        memory.grow(self.model, {paging: wanted}, {}, self._spare)
        if memory.counts[paging] < wanted:
            self._is_full.add(paging)
        table.add_pages(added := memory.counts[paging] - table.count)
        return added > 0

    def _first_count(self, paging: Paging, prompts: Sequence[Any], steps: int) -> int:
        if paging.size == WHOLE:
            return len(prompts)
        token_bytes = sum(n / p.size for p, n in self._memory.page_bytes.items()) * len(prompts)
        spare = int(store.weight_bytes(self.model) * _SPARE_SHARE / token_bytes)
        room, count = min(steps, max(_FIRST_ROOM, spare)), 0
        for prompt, rows in Counter(prompt.tobytes() for prompt in prompts).items():
            length = len(prompt) // prompts[0].itemsize
            own = most_pages(paging, length % paging.size + room)
            count += min(
                length // paging.size + rows * own, rows * most_pages(paging, length + room)
            )
        in_chunk = min(CHUNK, sum(map(len, prompts))) // paging.size
        return count + in_chunk * (0 < paging.window < max(map(len, prompts)))


def _even_chunk(tokens: int) -> int:
    """A short last one would take smaller tiles, which are slower and have to be compiled."""
    chunks = -(-tokens // CHUNK)
    return min(-(-tokens // (chunks * _ROUND_CHUNK)) * _ROUND_CHUNK, CHUNK)


def working_bytes(model: Snapshot, tokens: int, rows: int) -> int:
    """For a forward and its logits. torch may hold a layer's results three times, in pieces."""
    head, layers = model.decoder.head, len(model.decoder.layers)
    outputs = (w.shape[-2] for w in model.weights if w.ndim > 1 and w.shape[-2] != head.n)
    widths = 3 * sum(outputs) // layers + 8 * head.k
    return int(tokens * widths * model.like.itemsize + rows * head.n * _SAMPLER_BYTES)


def most_pages(paging: Paging, tokens: int) -> int:
    """The most that a row of this length holds between two forwards."""
    pages = -(-tokens // paging.size)
    return min(pages, paging.window // paging.size + 2) if paging.window else pages
