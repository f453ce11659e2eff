"""The functions whose work a kernel does, such as `F.silu`. Nobody may have replaced them.

They are read from the code that the kernel stands for, so no list of them can fall behind.
"""

import dis
import functools
import importlib
import inspect
import sys
from collections.abc import Iterator
from types import CodeType, ModuleType
from typing import Any

import torch
from torch.compiler import is_compiling

from ...errors import UnsupportedError
from .methods import methods_of

_LIBRARIES = ("torch", "transformers")
_MATH = ("torch", "torch.nn.functional", "torch._C._nn", "torch.special", "torch.linalg")
# A swap still calls the first. The others only look for tensor subclasses.
_HARMLESS = ("eager_attention_forward", "has_torch_function", "handle_torch_function")


class Functions:
    def __init__(self) -> None:
        self._watched: list[tuple[Any, str, Any]] = []
        self._cached: list[tuple[Any, str, Any]] = []
        self.registered: list[tuple[Any, str, Any]] = []

    def change(self) -> str | None:
        # torch 2.11 cannot trace a comparison of cached functions, so a graph has no guard on them.
        for owner, name, function in self._watched + self._cached * (not is_compiling()):
            if getattr(owner, name) is not function:
                return f"{name} was replaced"
        for registry, name, function in self.registered:
            if registry[name] is not function:
                return f"the experts' {name} function was replaced"
        return None

    def add_calls_of_module(self, kind: type) -> None:
        is_model = hasattr(kind, "base_model_prefix")  # whose other methods are those of `generate`
        for name, method in methods_of(kind):
            if name == "forward" or not is_model:
                self._add_calls_of(method)
        if hasattr(kind, "_apply_gate"):  # only a folder with experts has this module
            importlib.import_module(".experts", __package__).add_functions(self)

    def _add_calls_of(self, function: Any) -> None:
        function = inspect.unwrap(function)
        if not inspect.isfunction(function):
            return
        home: Any = sys.modules.get(function.__globals__["__name__"])
        for first, *attributes in _names_in(function.__code__):
            if first is None:
                # A method of something that is not known yet, which is most likely a tensor.
                if not attributes[0].startswith("_"):
                    self.add(torch.Tensor, attributes[0])
                continue
            owner, name = home, first
            while attributes and isinstance(inner := getattr(owner, name, None), ModuleType):
                owner, name = inner, attributes.pop(0)
            if (owner is home or owner.__name__ in _MATH) and not name.startswith(_HARMLESS):
                self.add(owner, name)

    def add(self, owner: Any, name: str) -> None:
        """This function of a Python module, and the ones that it calls."""
        function = getattr(owner, name, None)
        if not callable(function) or isinstance(function, type):
            return
        if any(name == known and owner is home for home, known, _ in self._watched + self._cached):
            return
        plain = undecorated(function)
        if not _is_stock(plain, owner, name):
            raise UnsupportedError(f"{name} was replaced")
        is_cached = type(function).__module__ == "functools"
        (self._cached if is_cached else self._watched).append((owner, name, function))
        if getattr(plain, "__module__", None) == owner.__name__ != "torch":
            self._add_calls_of(plain)


@functools.cache
def _names_in(code: CodeType) -> tuple[tuple[Any, ...], ...]:
    """Each dotted name that it reads, like `nn.functional.silu`. A local one starts with None."""
    return tuple(dict.fromkeys(_dotted_names(code)))


def _dotted_names(code: CodeType) -> Iterator[tuple[Any, ...]]:
    name: tuple[Any, ...] = ()
    for instruction in dis.get_instructions(code):
        is_attribute = instruction.opname in ("LOAD_ATTR", "LOAD_METHOD")
        if is_attribute and name:
            name += (instruction.argval,)
        elif is_attribute:
            yield None, instruction.argval
        elif instruction.opname != "EXTENDED_ARG":
            if name:
                yield name
            name = (instruction.argval,) if instruction.opname == "LOAD_GLOBAL" else ()
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _dotted_names(constant)


def _is_stock(function: Any, owner: Any, name: str) -> bool:
    """Another project's own functions are known only by what a probe finds them to compute."""
    package = "torch" if owner is torch.Tensor else _package(owner.__name__)
    if package not in _LIBRARIES:
        return True
    if inspect.isbuiltin(function) or inspect.ismethoddescriptor(function):
        own = getattr(function, "__name__", "").removeprefix("linalg_").removeprefix("special_")
        return bool(own.strip("_") == name.strip("_"))
    inner = getattr(function, "__wrapped__", None)
    if not inspect.isfunction(function):  # such as one with a cache
        return type(function).__module__ == "functools" and _is_stock(inner, owner, name)
    # A replacement can copy a function's name and module, but not those of its code.
    home = _package(function.__globals__["__name__"])
    if inner is not None:
        is_trusted = home in _LIBRARIES or home in sys.stdlib_module_names
        return is_trusted and _is_stock(inner, owner, name)
    is_named = package != "torch" or name.startswith("_") or function.__code__.co_name == name
    return home in _LIBRARIES and is_named


def undecorated(function: Any) -> Any:
    """Hugging Face's `kernels` turns a function that it could replace into a module."""
    forward: Any = getattr(type(function), "forward", None)
    if inspect.isfunction(forward) and _package(forward.__globals__["__name__"]) == "kernels":
        return inspect.getclosurevars(forward).nonlocals.get("func")
    return function


def _package(name: str) -> str:
    return name.partition(".")[0]
