"""Watches or stops the calls that a generated file hands to torch's own product."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any
from unittest import mock

_GATE = "_try_cublas"  # the file's function that takes such a call, and returns whether it did


def is_in(module: ModuleType) -> bool:
    return hasattr(module, _GATE)


@contextmanager
def watched(module: ModuleType, answers: list[bool], refused: bool = False) -> Iterator[None]:
    """Note whether cuBLAS takes each call that it is offered. The Triton tile takes the others."""
    if not is_in(module):
        yield
        return
    gate = getattr(module, _GATE)

    def noting(*arguments: Any) -> bool:
        answers.append(not refused and gate(*arguments))
        return answers[-1]

    with mock.patch.object(module, _GATE, noting):
        yield


def refuse(module: ModuleType) -> ModuleType:
    """From now on, this module runs only its own kernels."""
    setattr(module, _GATE, lambda *_: False)
    return module
