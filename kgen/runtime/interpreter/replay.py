"""Replays what Triton's front end made of an operation, in place of working it out again.

The front end is the compiler's too, so it sees only types and constants. For equal ones it calls
the builder in the same way, and its type checks take longer than the arithmetic of those calls.
"""

import functools
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import triton.language as tl
from triton.runtime import interpreter

from kgen.runtime.interpreter.wrapping import Handle, Patch

_BUILDER = interpreter.interpreter_builder
_SEMANTIC = type(interpreter.interpreter_semantic)(_BUILDER)
# Builder methods whose result is a constant if their operands are.
_FOLDED = ("get_", "create_make_range", "create_splat", "create_broadcast")
_MOST_TRACES = 4096  # of one operation, since a loop's counter is among the constants


@functools.cache
def install() -> None:
    def patch(owner: object, name: str, builtin: Patch, _: Any, scope: Any) -> None:
        scope.set_attr(owner, name, _replaying(builtin))

    interpreter._patch_attr = patch


@functools.cache
def _replaying(builtin: Patch) -> Patch:
    traces: dict[Hashable, _Trace | None] = {}
    seen: set[Hashable] = set()

    def operation(*arguments: Any, _semantic: Any = None, **keywords: Any) -> Any:
        handles: list[Any] = []
        try:
            key = _key(arguments, handles)
            if keywords:
                key += (*keywords, _key(keywords.values(), handles))
        except _UnknownKindError:
            return builtin(*arguments, **keywords, _semantic=_SEMANTIC)
        is_outermost = _SEMANTIC.builder is _BUILDER
        if is_outermost and (trace := traces.get(key)):
            return trace.replay(handles)

        call = functools.partial(builtin, *arguments, **keywords, _semantic=_SEMANTIC)
        # A trace of `x * x` could not tell its operands apart.
        if not is_outermost or key in traces or len(set(map(id, handles))) < len(handles):
            return call()
        if key not in seen:  # many never come again, and the first sets up `operators`
            if len(seen) >= _MOST_TRACES:
                seen.clear()
                traces.clear()
            seen.add(key)
            return call()
        result, traces[key] = _Recorder(handles).record(call)
        return result

    return operation


class _UnknownKindError(Exception):
    """No key can stand for this argument."""


def _key(values: Iterable[Any], handles: list[Any]) -> tuple[Hashable, ...]:
    """All that the front end can see of these values. Their tensors' handles join `handles`."""
    key: list[Any] = []
    for value in values:
        kind = type(value)
        if kind is tl.tensor and type(handle := value.handle) is Handle:
            handles.append(handle)
            key.append((value.type.name, handle.data.dtype, handle.data.shape))
        elif value is None or kind in (int, bool, str):
            key.append((kind, value))
        elif kind is float:
            key.append((kind, value.hex()))  # -0.0 equals 0.0
        elif kind is tl.constexpr:
            key.append((kind, _key([value.value], handles)))
        elif kind in (tl.dtype, tl.pointer_type):
            key.append((kind, value.name))
        elif kind is slice:
            key.append((kind, _key([value.start, value.stop, value.step], handles)))
        elif kind in (tuple, list, tl.tuple):
            key.append((kind, _key(value, handles)))
        else:
            raise _UnknownKindError
    return tuple(key)


@dataclass(frozen=True)
class _Trace:
    """Its values lie in one list: the operands' handles, then constants and each step's result."""

    rest: list[Any]  # what follows the handles
    steps: list[tuple[str, list[int], int]]  # a builder's method, where it reads, where it writes
    result: int
    tensor: dict[str, Any]  # the result's attributes

    def replay(self, handles: list[Any]) -> Any:
        values = handles + self.rest
        for method, reads, write in self.steps:
            values[write] = getattr(_BUILDER, method)(*map(values.__getitem__, reads))
        tensor = object.__new__(tl.tensor)
        tensor.__dict__ = self.tensor.copy()
        tensor.handle = values[self.result]
        return tensor


class _Recorder:
    """Stands in for the builder during one operation."""

    def __init__(self, handles: list[Any]) -> None:
        self._operands = len(handles)
        self._values = list(handles)
        self._varying = set(range(len(handles)))
        self._steps: list[tuple[str, list[int], int]] = []
        self._is_complete = True  # every value came from an operand, a constant or a step

    def record(self, call: Callable[[], Any]) -> tuple[Any, _Trace | None]:
        _SEMANTIC.builder = self
        try:
            result = call()
        finally:
            _SEMANTIC.builder = _BUILDER
        if type(result) is not tl.tensor:
            return result, None
        place = self._place(result.handle)
        constants = [None if i in self._varying else each for i, each in enumerate(self._values)]
        tensor = vars(result) | {"handle": None}
        trace = _Trace(constants[self._operands :], self._steps, place, tensor)
        return result, trace if self._is_complete else None

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(_BUILDER, name)
        return functools.partial(self._call, name) if callable(attribute) else attribute

    def _call(self, method: str, *arguments: Any, **keywords: Any) -> Any:
        reads = list(map(self._place, arguments))
        result = getattr(_BUILDER, method)(*arguments, **keywords)
        is_constant = method.startswith(_FOLDED) and self._varying.isdisjoint(reads)
        if keywords or not (is_constant or result is None or type(result) is Handle):
            self._is_complete = False
        if not is_constant:
            self._varying.add(len(self._values))
            self._steps.append((method, reads, len(self._values)))
        self._values.append(result)
        return result

    def _place(self, value: Any) -> int:
        """Of the step that last gave this handle. Anything else is a new constant."""
        if type(value) is Handle:
            for place in reversed(range(len(self._values))):
                if self._values[place] is value:
                    return place
        members = value if isinstance(value, list | tuple) else [value]
        if any(isinstance(member, Handle | tl.tensor) for member in members):
            self._is_complete = False
        self._values.append(value)
        return len(self._values) - 1
