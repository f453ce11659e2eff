"""Runs generators in a child process.

One process cannot both interpret and compile Triton, and a bad kernel can crash or hang whichever
process runs it. So kernels never run in the one that the user started.
"""

import contextlib
import gc
import os
import pkgutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

from kgen.kit.errors import KgenError

Event = TypeVar("Event")
DEFAULT_TIMEOUT = 600.0
_START_TIMEOUT = 300.0

Kind = Literal["gpu", "interpreter", "compiler"]
# Several of these run at once, so threads would only spin. And glibc would hand the memory of each
# large temporary array back to the system, and fault it in again, 4 KiB at a time.
_ON_A_CPU = {
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
    "MALLOC_MMAP_THRESHOLD_": str(32 * 2**20),
    "MALLOC_TRIM_THRESHOLD_": str(256 * 2**20),
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1:glibc.malloc.tcache_count=512",
}
_ENVIRONMENTS: dict[Kind, dict[str, str]] = {
    "gpu": {"TRITON_INTERPRET": "0"},
    "interpreter": {"TRITON_INTERPRET": "1", **_ON_A_CPU},
    "compiler": {"TRITON_INTERPRET": "0", **_ON_A_CPU},
}


class WorkerDiedError(RuntimeError):
    """The child crashed, hung or raised. The next job starts a new one."""


@dataclass(frozen=True)
class InWorker:
    """A job by its name, "module:function", so that only the worker imports it, and torch."""

    name: str

    def __call__(self, *arguments: Any) -> Iterator[Any]:
        yield from pkgutil.resolve_name(self.name)(*arguments)


class Worker:
    def __init__(self, kind: Kind, timeout: float = DEFAULT_TIMEOUT) -> None:
        """`timeout` is the most seconds between two events of a job."""
        self._kind, self._timeout = kind, timeout
        self._child: _Child | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def stop(self) -> None:
        child, self._child = self._child, None
        if child is not None:
            child.kill()

    def stream(self, job: Callable[..., Iterator[Event]], *arguments: Any) -> Iterator[Event]:
        """Yield what `job(*arguments)` yields in the child. Both must be picklable."""
        try:
            if self._child is None:
                self._child = _Child(self._kind)
                self._child.receive(_START_TIMEOUT)
            child = self._child
            child.connection.send((job, arguments))
            while (message := child.receive(self._timeout))[0] == "event":
                yield message[1]
            if message[0] == "refused":
                raise KgenError(message[1])
            if message[0] == "raised":
                raise WorkerDiedError(message[1])
        except BaseException:
            self.stop()
            raise


class _Child:
    def __init__(self, kind: Kind) -> None:
        self.connection, theirs = Pipe()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed in kill)
        # The child must find this very kgen, even if it is not installed.
        start = (
            f"import sys; sys.path.insert(0, {str(Path(__file__).parents[2])!r}); "
            f"from kgen.runtime.worker import serve; del sys.path[0]; serve({theirs.fileno()})"
        )
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", start],
            env=os.environ | _ENVIRONMENTS[kind],
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            start_new_session=True,  # so that compilers it has started can be killed with it
        )
        theirs.close()

    def receive(self, timeout: float) -> tuple[str, Any]:
        try:
            if not self.connection.poll(timeout):
                raise WorkerDiedError(f"hung: no answer in {timeout:g} s")
            message: tuple[str, Any] = self.connection.recv()
        except (EOFError, OSError):
            raise WorkerDiedError(self._cause_of_death()) from None
        return message

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._log.close()

    def _cause_of_death(self) -> str:
        status = self._process.wait()
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        last_words = []
        with contextlib.suppress(ValueError):  # the log is closed if the user interrupted
            self._log.seek(0)
            last_words = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
        return ": ".join([f"crashed ({cause})", *last_words])


def serve(descriptor: int) -> None:
    """The child's side."""
    threading.Thread(target=_exit_with_parent, args=(os.getppid(),), daemon=True).start()
    import torch  # noqa: F401 (slow, and no job's timeout should pay for it)

    gc.freeze()  # or each full collection would walk all of torch
    gc.set_threshold(50_000)  # the compiler makes syntax trees by the thousand
    connection = Connection(descriptor)
    connection.send(("ready", None))
    while True:
        job, arguments = connection.recv()
        try:
            for event in job(*arguments):
                connection.send(("event", event))
            connection.send(("done", None))
        except KgenError as error:
            connection.send(("refused", str(error)))
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            summary = " ".join(str(error).split())[:400]
            where = f"{Path(place.filename).name}:{place.lineno}"
            connection.send(("raised", f"{type(error).__name__} at {where}: {summary}"))


def _exit_with_parent(parent: int) -> None:
    """Without this, a hung kernel would outlive a kgen that was killed."""
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)
