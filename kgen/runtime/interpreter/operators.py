"""A short way through the usual arithmetic, whose type checks take most of the interpreter's time.

The first operation on each pair of types goes Triton's way. It gives the result's type, and must
agree with the short way, which then serves the later ones.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton.language.semantic import TritonSemantic

from kgen.runtime.interpreter.wrapping import Builder, Handle, Patch, wraps

_OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "floordiv": lambda a, b: (a - np.fmod(a, b)) // b,  # toward zero
    "mod": np.fmod,
    "less_than": np.less,
    "less_equal": np.less_equal,
    "greater_than": np.greater,
    "equal": np.equal,
    "greater_equal": np.greater_equal,
    "and_": np.bitwise_and,
}
_NUMPY_TYPES = {"int1": np.bool_, "int32": np.int32, "int64": np.int64, "fp32": np.float32}


@functools.cache
def install() -> None:
    Builder.create_short_way = _create_short_way  # in the builder, where `replay` sees it
    for name in _OPERATIONS:
        wraps(TritonSemantic, name)(functools.partial(_operate, name, {}))


def _operate(
    name: str,
    known: dict[Any, Any],
    original: Patch,
    semantic: Any,
    a: Any,
    b: Any,
    /,
    *rest: Any,
    **keywords: Any,
) -> Any:
    key = (_kind(a), _kind(b))
    if plan := known.get(key):
        compute, tensor_state, handle_type = plan
        result = object.__new__(tl.tensor)
        operands = (getattr(each, "handle", each) for each in (a, b))
        handle = semantic.builder.create_short_way(compute, handle_type, *operands)
        vars(result).update(tensor_state, handle=handle)
        return result
    result = original(semantic, a, b, *rest, **keywords)
    if key not in known and None not in key and isinstance(result.handle, Handle):
        known[key], expected = None, result.handle.data
        if compute := _short_way(name, a, b):
            got = compute(_data(a), _data(b))
            if got.dtype == expected.dtype and np.array_equal(got, expected, equal_nan=True):
                known[key] = (compute, {**vars(result), "handle": None}, result.handle.dtype)
    return result


def _create_short_way(_: Any, compute: Callable[..., Any], dtype: Any, a: Any, b: Any) -> Any:
    return Handle(compute(getattr(a, "data", a), getattr(b, "data", b)), dtype)


def _kind(operand: Any) -> object:
    """What Triton's rules look at. A number far from 1 may change the result's type."""
    if type(operand) is tl.tensor and type(operand.handle) is Handle and operand.handle.data.ndim:
        return operand.type.name, operand.handle.data.dtype, operand.handle.data.shape
    if type(operand) in (int, float) and (operand == 0 or 1e-37 < abs(operand) < 2**31):
        return type(operand)
    return None


def _data(operand: Any) -> Any:
    return operand.handle.data if type(operand) is tl.tensor else operand


def _short_way(name: str, a: Any, b: Any) -> Callable[..., Any] | None:
    """Only where Triton's rules for the two types are plainly those of numpy."""
    types = [each.dtype.name if type(each) is tl.tensor else type(each) for each in (a, b)]
    if name == "add" and type(a) is tl.tensor and a.dtype.is_ptr():
        size = max(a.dtype.element_ty.primitive_bitwidth // 8, 1)
        is_offset = types[1] in ("int32", "int64", int)
        return functools.partial(_advanced, size) if is_offset else None
    alike = {"int1"} if name == "and_" else {"fp32", float, int}
    if name not in ("and_", "truediv") and set(types) <= {"int32", "int64", int}:
        alike = set(types)
    tensors = [each for each in types if each in _NUMPY_TYPES]
    if not tensors or not set(types) <= alike:
        return None
    common, operation = _NUMPY_TYPES[max(tensors)], _OPERATIONS[name]  # int64 over int32
    return lambda a, b: operation(np.asarray(a, common), np.asarray(b, common))


def _advanced(itemsize: int, addresses: Any, offsets: Any) -> Any:
    return addresses + (np.asarray(offsets, np.int64) * itemsize).astype(np.uint64)
