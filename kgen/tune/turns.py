"""Tuners that share a GPU compile side by side, and take turns to run."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from filelock import FileLock


@contextmanager
def gpu_turn() -> Iterator[None]:
    """Wait until none of this user's other tuners has work on the GPU to spoil a timing."""
    gpu = torch.cuda.get_device_properties().uuid
    path = Path(tempfile.gettempdir(), f"kgen-{os.getuid()}-{gpu}.lock")
    with FileLock(path).acquire(poll_interval=0.005):
        yield
        torch.cuda.synchronize()
