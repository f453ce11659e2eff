"""Runs tasks side by side, on workers that are kept between them."""

import queue
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager

from kgen.runtime.worker import Kind, Worker

Task = tuple[Callable[[], None], Future[None]]


class Pool(ExitStack):
    """A worker takes seconds to start, so there is a new one only when none of its kind is idle."""

    def __init__(self, timeout: float) -> None:
        super().__init__()
        self._timeout = timeout
        self._idle: defaultdict[Kind, list[Worker]] = defaultdict(list)

    @contextmanager
    def worker(self, kind: Kind) -> Iterator[Worker]:
        try:
            worker = self._idle[kind].pop()
        except IndexError:
            worker = self.enter_context(Worker(kind, self._timeout))
        try:
            yield worker
        finally:
            self._idle[kind].append(worker)

    def reassign(self, old: Kind, new: Kind) -> None:
        self._idle[new] += self._idle.pop(old)


def start(tasks: Sequence[Task], at_once: int) -> None:
    """In their order, on daemon threads, so that Ctrl-C does not wait for a kernel."""
    waiting: queue.SimpleQueue[Task | None] = queue.SimpleQueue()

    def work() -> None:
        while task := waiting.get():
            run, outcome = task
            try:
                run()
                outcome.set_result(None)
            except Exception as error:
                outcome.set_exception(error)

    threads = min(at_once, len(tasks))
    for task in (*tasks, *[None] * threads):
        waiting.put(task)
    for _ in range(threads):
        threading.Thread(target=work, daemon=True).start()
