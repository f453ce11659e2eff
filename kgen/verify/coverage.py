"""Tells whether a call takes a path through a file that no earlier call took."""

import functools
import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from triton.runtime.jit import KernelInterface


@dataclass
class Launches:
    """What sets the code of some launches apart, short of sizes, strides and alignment."""

    # Each kernel with all its constants and options together.
    tiles: set[Hashable] = field(default_factory=set)
    # Each of a kernel's parameters on its own, with the form of what it was given.
    forms: set[Hashable] = field(default_factory=set)

    def add(self, other: "Launches") -> None:
        self.tiles |= other.tiles
        self.forms |= other.forms

    def note(self, function: Any, arguments: tuple[Any, ...], options: Mapping[str, Any]) -> None:
        is_constant = _constant_parameters(function)
        given = dict(zip(is_constant, arguments, strict=False)) | dict(options)
        constants = [
            (name, repr(value))
            for name, value in given.items()
            if is_constant.get(name, True) and not isinstance(value, tuple)
        ]
        self.tiles.add((function.__name__, *constants))
        self.forms |= {(function.__name__, name, _form(value)) for name, value in given.items()}


@contextmanager
def noting(dry_run: bool = False) -> Iterator[Launches]:
    """Of the launches that go through Triton. In a dry run they do nothing else."""
    launches, subscript = Launches(), KernelInterface.__getitem__

    def launcher(kernel: Any, grid: Any) -> Callable[..., Any]:
        def launch(*arguments: Any, **options: Any) -> Any:
            launches.note(kernel.fn, arguments, options)
            return None if dry_run else subscript(kernel, grid)(*arguments, **options)

        return launch

    with mock.patch.object(KernelInterface, "__getitem__", launcher):
        yield launches


@functools.lru_cache(maxsize=64)
def _constant_parameters(function: Any) -> dict[str, bool]:
    parameters = inspect.signature(function).parameters
    return {name: "constexpr" in str(each.annotation) for name, each in parameters.items()}


def _form(value: object) -> Hashable:
    """What a kernel may branch on while it is compiled."""
    if isinstance(value, tuple):
        return tuple(map(_form, value))
    if isinstance(value, torch.Tensor):
        return value.dtype
    return value if isinstance(value, bool | str) else type(value).__name__
