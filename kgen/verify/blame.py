"""Tells an error in a project's own harness or reference from a fault of the generated file."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from kgen.kit.errors import KgenError, describe, place_in
from kgen.workspace.project import Kernel


class HarnessError(KgenError):
    """It says nothing about the file, so it ends the command and fails no check."""


@contextmanager
def on_the_harness(kernel: Kernel, part: str) -> Iterator[None]:
    """For code that does not call the file."""
    folder = kernel.spec.family.folder
    try:
        yield
    except Exception as error:
        if folder is None or isinstance(error, torch.OutOfMemoryError):
            raise
        raise HarnessError(
            f"{place_in(folder, error)}: {part} raised {describe(error)}. "
            f"Fix it, and then verify {kernel.path.name} again"
        ) from None


def described(kernel: Kernel, error: Exception) -> str:
    """A harness that calls the file may raise by the fault of either, so this says where it did."""
    folder = kernel.spec.family.folder
    files = [Path(frame.filename) for frame in traceback.extract_tb(error.__traceback__)]
    is_outside = not any(file.name.startswith(kernel.path.name) for file in files)
    if folder and is_outside and any(file.is_relative_to(folder) for file in files):
        return f"{place_in(folder, error)} raised {describe(error)}"
    return describe(error)
