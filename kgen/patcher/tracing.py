"""Work that torch.compile does once as it traces, and leaves out of its graph."""

import itertools
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

Function = TypeVar("Function", bound=Callable[..., Any])

_serial = itertools.count()
BY_HANDLE: "weakref.WeakValueDictionary[str, Any]" = weakref.WeakValueDictionary()


def untraced(function: Function) -> Function:
    """What it returns is taken for a constant. Its arguments must be constants too."""
    return cast(Function, torch.compiler.assume_constant_result(function))


def handle_of(owner: object) -> str:
    """A constant that stands for an object, for as long as that lives."""
    BY_HANDLE[handle := str(next(_serial))] = owner
    return handle


@untraced
def call(handle: str, method: str, *arguments: Any) -> Any:
    return getattr(BY_HANDLE[handle], method)(*arguments)
