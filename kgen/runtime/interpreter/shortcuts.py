"""Spares the interpreter work that changes no result, and that takes most of its time."""

import functools
import inspect
from typing import Any

import triton.language as tl
from triton.runtime import interpreter

from kgen.runtime.interpreter.wrapping import Patch, wraps


@functools.cache
def install() -> None:
    # Checks for integer overflow, whose outcome is ignored outside debug mode.
    object.__setattr__(interpreter.interpreter_builder.options, "sanitize_overflow", False)
    _patch_the_language_once()
    _remember_types()
    _unwrap_quickly()
    _find_builtins_once()


def _patch_the_language_once() -> None:
    """Each call of one @triton.jit function from another patches the whole language again, as the
    callee's module sees it. Once for each module in a launch is enough."""
    patched: set[str] = set()

    @wraps(interpreter.GridExecutor, "__call__")
    def launch(original: Patch, *arguments: Any, **keywords: Any) -> Any:
        patched.clear()
        return original(*arguments, **keywords)

    @wraps(interpreter.InterpretedFunction, "__call__")
    def call(original: Patch, function: Any, *arguments: Any, **keywords: Any) -> Any:
        if function.fn.__module__ in patched:
            return function.rewrite()(*arguments, **keywords)
        patched.add(function.fn.__module__)
        return original(function, *arguments, **keywords)


def _find_builtins_once() -> None:
    """Each launch searches the whole language for them, which takes longer than a small kernel."""

    @functools.cache
    def candidates(owner: object) -> list[str]:
        return [name for name, _ in inspect.getmembers(owner, tl.core.is_builtin)]

    def patch(owner: object, builder: Any, scope: Any) -> None:
        for name in candidates(owner):
            if tl.core.is_builtin(member := getattr(owner, name)):  # unless it is still patched
                interpreter._patch_attr(owner, name, member, builder, scope)

    interpreter._patch_builtin = patch


def _remember_types() -> None:
    """Every operation builds its result's type and shape anew, which costs more than its data."""
    block_types: dict[tuple[Any, ...], dict[str, Any]] = {}
    tensors: dict[str, dict[str, Any]] = {}
    numpy_types: dict[str, Any] = {}

    @wraps(tl.block_type, "__init__")
    def block_type(original: Patch, new: Any, element_ty: Any, shape: Any) -> None:
        key = (element_ty.name, *(getattr(size, "value", size) for size in shape))
        if key not in block_types:
            original(new, element_ty, shape)
            block_types[key] = vars(new).copy()
        vars(new).update(block_types[key], element_ty=element_ty)

    @wraps(tl.tensor, "__init__")
    def tensor(original: Patch, new: Any, handle: Any, type: Any) -> None:
        if type.name not in tensors:
            original(new, None, type)
            tensors[type.name] = vars(new).copy()
        vars(new).update(tensors[type.name], handle=handle, type=type, dtype=type.scalar)

    @wraps(interpreter, "_get_np_dtype")
    def numpy_type(original: Patch, type: Any) -> Any:
        if type.name not in numpy_types:
            numpy_types[type.name] = original(type)
        return numpy_types[type.name]


def _unwrap_quickly() -> None:
    """Each argument of each operation is searched for constants, though most can hold none."""
    unwrap, plain = tl.core._unwrap_if_constexpr, {tl.tensor, int, float, bool, type(None)}
    tl.core._unwrap_if_constexpr = lambda value: value if type(value) in plain else unwrap(value)
