"""Which pages each row has. It is all on the host, and holds no tensors."""

from typing import Any

import numpy as np

from ...paged_batch import Paging


class PageTable:
    """Rows may share a page, until one of them is to write into it and gets a copy."""

    def __init__(self, paging: Paging, rows: int, entries: int, count: int) -> None:
        self.paging, self.entries = paging, np.full((rows, entries), -1, np.int32)
        self.free = list(range(count))[::-1]
        self.copies: dict[int, int] = {}  # each page's source; due before the next forward
        self._users = np.zeros(count + 1, np.int32)  # the last stands for -1, and stays 0

    @property
    def count(self) -> int:
        return len(self._users) - 1

    def add_pages(self, count: int) -> None:
        self.free[:0] = range(self.count + count - 1, self.count - 1, -1)
        self._users = np.pad(self._users, (0, count))

    def lacking(self, rows: Any, positions: Any) -> Any:
        """Whether each row needs another page to write at its position."""
        self._widen(int(positions.max(initial=0)) + 1)
        return self._users[self.entries[rows, positions // self.paging.size]] != 1

    def reserve(self, row: int, start: int, end: int) -> bool:
        """For the tokens from `start` to `end`. If too few are free, it keeps those that it got."""
        self._widen(end)
        self.trim(row, start)
        for entry in range(start // self.paging.size, (end - 1) // self.paging.size + 1):
            if self._users[old := self.entries[row, entry]] == 1:
                continue
            if not self.free:
                return False
            self.entries[row, entry] = new = self.free.pop()
            self._users[new] = 1
            if old >= 0:
                self.copies[new] = old
                self._users[old] -= 1
        return True

    def share(self, source: int, row: int) -> None:
        self.entries[row] = pages = self.entries[source]
        self._users[pages[pages >= 0]] += 1

    def trim(self, row: int, position: int) -> None:
        """Free the pages that have left the window of the token at this position."""
        size, window = self.paging
        if 0 < window <= position:
            self.release(row, (position + 1 - window) // size)

    def release(self, row: int, end: int | None = None) -> None:
        entries = self.entries[row, :end]
        pages = entries[entries >= 0]
        self._users[pages] -= 1
        self.free += pages[self._users[pages] == 0].tolist()
        entries[:] = -1

    def _widen(self, tokens: int) -> None:
        """By doubling, since each width has graphs of its own."""
        while (width := self.entries.shape[1]) * self.paging.size < tokens:
            self.entries = np.pad(self.entries, ((0, 0), (0, width)), constant_values=-1)
