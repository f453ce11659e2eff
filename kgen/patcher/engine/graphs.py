"""Work on fixed tensors that runs once as it is, which compiles it, and then as a CUDA graph."""

import contextlib
import functools
import gc
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch

from ..kernels import Found, Launch, launcher

# While one thread captures a graph, torch lets no other draw random numbers on that GPU.
CAPTURE_LOCK = threading.Lock()

Work = Callable[[Launch], torch.Tensor]

_unused: list[torch.cuda.CUDAGraph] = []


class Capture:
    """Owns a CUDA graph, and never destroys it during a capture, which CUDA does not survive.

    Python may collect an old model at any moment, also during a capture that is not ours.
    """

    def __init__(self) -> None:
        self._graphs = [torch.cuda.CUDAGraph()]  # a list, so that the finalizer can empty it
        self.release = weakref.finalize(self, _discard, self._graphs)
        self.release.atexit = False

    def record(self, work: Callable[[], torch.Tensor], pool: "Pool") -> torch.Tensor:
        """`torch.cuda.graph` would wait for the GPU and empty torch's cache of memory."""
        with CAPTURE_LOCK, _collector_paused(), torch.cuda.stream(_capture_stream(pool.device)):
            self._graphs[0].capture_begin(pool.handle, capture_error_mode="thread_local")
            try:
                return work()
            finally:
                self._graphs[0].capture_end()

    def replay(self) -> None:
        self._graphs[0].replay()


class Pool:
    """Memory for graphs that never run at once. Torch would keep that of each old one cached."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.handle = device, torch.cuda.graph_pool_handle()
        self._anchor = Capture()  # a pool ends with its last graph
        self._anchor.record(partial(torch.zeros, 1, device=device), self)

    def release(self) -> None:
        self._anchor.release()
        with CAPTURE_LOCK:
            torch.cuda.empty_cache()


class Graph:
    def __init__(self, pool: Pool | None) -> None:
        """Without a pool, it stays eager."""
        self._pool, self._calls = pool, Counter[str]()
        self._captured: tuple[Capture, torch.Tensor] | None = None

    @property
    def is_captured(self) -> bool:
        return self._captured is not None

    def run(self, work: Work, kernels: Mapping[str, Found], calls: Counter[str]) -> torch.Tensor:
        """Its result lasts until the next run of a graph in the pool."""
        eagerly = partial(self._eagerly, work, kernels)
        if self._pool is None or not self._calls:
            result = eagerly()
        else:
            capture, result = self._captured = self._captured or _capture(eagerly, self._pool)
            capture.replay()
        calls.update(self._calls)
        return result

    def release(self) -> None:
        """Now, even if a traceback still refers to this."""
        captured, self._captured = self._captured, None
        if captured is not None:
            captured[0].release()

    def _eagerly(self, work: Work, kernels: Mapping[str, Found]) -> torch.Tensor:
        calls: list[str] = []
        result, self._calls = work(launcher(kernels, calls.append)), Counter(calls)
        return result


def _capture(work: Callable[[], torch.Tensor], pool: Pool) -> tuple[Capture, torch.Tensor]:
    capture = Capture()
    try:
        return capture, capture.record(work, pool)
    except BaseException:
        capture.release()
        raise


def destroy_unused() -> None:
    """Unless a capture is under way. They then wait for a later call of this."""
    if not _unused or torch.cuda.is_current_stream_capturing():
        return
    if CAPTURE_LOCK.acquire(blocking=False):
        try:
            _unused.clear()
        finally:
            CAPTURE_LOCK.release()


def _discard(graphs: list[torch.cuda.CUDAGraph]) -> None:
    _unused.append(graphs.pop())
    destroy_unused()


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """The garbage may hold other people's graphs."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Torch hands out the same few streams again, but those of a high priority are seldom used."""
    return torch.cuda.Stream(device, priority=-1)
