"""The scheduler over drawn lengths, shared prompts and page counts.

The model here only writes each token into its page, and reads back what its row can see.
"""

from collections import Counter
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kgen.patcher.engine.paged import memory, runner, scheduler
from kgen.patcher.mixers import Settings
from kgen.patcher.mixers.paged import Pages
from kgen.patcher.paged_batch import WHOLE, Paging

SIZE, WINDOW = 4, 6
PAGINGS = (Paging(SIZE), Paging(SIZE, WINDOW), Paging(WHOLE))


def seen(tokens):
    """A digest of what full attention, a window and a recurrent state know of these."""
    return [hash(tuple(tokens)) % 997, hash(tuple(tokens[-WINDOW:])) % 997, sum(tokens)]


class Recording:
    """In the place of the Runner."""

    def __init__(self, states, *_):
        self._states, self.release_graphs = states, lambda: None

    def step(self, model, ids, sequences, calls):
        return self.prefill(model, ids, sequences, [1] * len(ids), range(len(ids)), calls)

    def prefill(self, model, ids, sequences, counts, lasts, calls):
        found, (full, window, sums) = [], (state.tensors[0] for state in self._states)
        for row, new in enumerate(ids.split(list(counts))):
            tables, end = [sequences.page_tables[p][row] for p in PAGINGS], sequences.lengths[row]
            for position, token in enumerate(new.tolist(), end - len(new)):
                for cache, table in zip((full, window), tables, strict=False):
                    assert table[position // SIZE] >= 0
                    cache[table[position // SIZE], position % SIZE] = token
                sums[tables[2][0], 0] = token + (sums[tables[2][0], 0] if position else 0)
                read = [
                    tuple(
                        int(cache[table[t // SIZE], t % SIZE]) for t in range(first, position + 1)
                    )
                    for cache, table, first in zip(
                        (full, window), tables, (0, max(position + 1 - WINDOW, 0)), strict=False
                    )
                ]
                found.append([*(hash(each) % 997 for each in read), int(sums[tables[2][0], 0])])
        return torch.tensor(found)[list(lasts)]


def model_and_memory():
    def mixer(paging):
        width = min(paging.size, SIZE)
        new_pages = lambda count, *_: Pages(torch.zeros(count, width).long())  # noqa: E731
        return SimpleNamespace(paging=lambda _: paging, new_pages=new_pages)

    model = SimpleNamespace(
        like=torch.zeros(1),
        weights=[],
        mixers=[(None, None, Settings())] * 3,
        decoder=SimpleNamespace(head=SimpleNamespace(n=0, k=0), layers=[None] * 3),
        largest=lambda values: values,
    )
    paged = SimpleNamespace(mixers=[*map(mixer, PAGINGS)], compiled=set())
    return model, memory.Memory(model, paged, None, None)


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(
    texts=st.lists(st.lists(st.integers(1, 9), min_size=1, max_size=19), min_size=1, max_size=3),
    rows=st.lists(st.tuples(st.integers(0, 2), st.integers(1, 11)), min_size=1, max_size=6),
    pages=st.integers(0, 40),
    chunk=st.integers(1, 30),
    room=st.integers(0, 8),
)
def test_no_page_leaks_and_no_row_changes_another(texts, rows, pages, chunk, room):
    tokens = [[*texts[text % len(texts)]] for text, _ in rows]
    ends = [len(own) + count for own, (_, count) in zip(tokens, rows, strict=True)]
    most = -(-max(ends) // SIZE) + 1 + pages  # at least one row fits

    def grow(self, model, wanted, least, spare):
        for paging, count in wanted.items():
            limit = most if paging.size == SIZE else 1 + pages // 4
            self._resize(paging, max(min(count, limit), least.get(paging, 0)))

    with (
        mock.patch.object(memory, "Runner", Recording),
        mock.patch.object(memory.Memory, "grow", grow),
        mock.patch.object(runner, "logits", lambda model, hidden, calls: hidden),
        mock.patch.multiple(scheduler, CHUNK=chunk, _FIRST_ROOM=room, _TABLE_ROOM=room),
    ):
        own = scheduler.Scheduler(*model_and_memory(), [*map(np.array, tokens)], 11, Counter())
        while left := [row for row, end in enumerate(ends) if len(tokens[row]) < end]:
            waiting = {row: np.array(tokens[row]) for row in left if not own.lengths[row]}
            logits = own.advance(torch.tensor([each[-1] for each in tokens]), waiting)
            assert logits is not None
            for row, values in zip(logits.rows, logits.values.tolist(), strict=True):
                assert values == seen(tokens[row])
                tokens[row].append(10 + 10 * int(row) + values[0] % 10)
            own.release(row for row in logits.rows if len(tokens[row]) == ends[row])
    for table in own.tables.values():
        assert sorted(table.free) == [*range(table.count)]
