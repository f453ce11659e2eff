"""One module's new `forward`: what it tries, and how it lives in the module."""

import copy
import functools
import inspect
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import MethodType
from typing import Any

from torch import nn

from ..report import Patch
from . import guard


@dataclass(frozen=True)
class Declined:
    """In place of a result: this call must take the original path."""

    reason: str


class Swap(ABC):
    """How a module's calls are served. It holds no module, so copies of one can share it."""

    name: str  # of its module in the model
    kernel_name: str
    watch: guard.Watch
    parts: Sequence[str] = ()  # paths of the modules whose work its kernel does

    @abstractmethod
    def attempt(self, patch: Patch, module: Any, /, *arguments: Any, **keywords: Any) -> Any:
        """The module's result, or Declined. It counts its kernel's calls."""

    def fallback_reason(self, module: Any) -> str | None:
        """What rules out a kernel, whatever the call's arguments are."""
        return guard.context() or self.watch.change(module)

    def reason_for_call(self, module: Any) -> str | None:
        return self.fallback_reason(module)

    def serve(self, patch: Patch, module: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if (reason := self.reason_for_call(module)) is None:
            result = self.attempt(patch, module, *arguments, **keywords)
            if not isinstance(result, Declined):
                return result
            reason = result.reason
        self.count_fallback(patch, module, reason)
        return self.fall_back(patch, module, *arguments, **keywords)

    def count_fallback(self, patch: Patch, module: Any, reason: str) -> None:
        patch.count_fallback(module, reason)

    def fall_back(self, patch: Patch, module: Any, /, *arguments: Any, **keywords: Any) -> Any:
        return type(module).forward(module, *arguments, **keywords)

    def install(self, patch: Patch, module: nn.Module) -> None:
        Forward(patch, module, self.serve).install()


class Forward(guard.Transparent):
    """Stands for one method, usually `forward`, in one instance's `__dict__`.

    The module's class, parameters and children stay as they are.
    """

    __slots__ = ("__weakref__", "_heir", "_module", "_name", "_patch", "_replaced", "_serve")

    def __init__(
        self, patch: Patch, module: nn.Module, serve: Callable[..., Any], name: str = "forward"
    ) -> None:
        self._patch, self._serve, self._name = patch, serve, name
        self._replaced: Any = None
        # A strong reference would be a cycle, which keeps the weights after `del model`. The heir
        # shares them, and serves whoever keeps this forward but drops its module.
        self._module, self._heir = weakref.ref(module), object.__new__(type(module))
        vars(self._heir).update(_without_forwards(vars(module)))
        patch._installed.add(self)

    @property
    def module(self) -> Any:
        module = self._module()
        return self._heir if module is None else module

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._serve(self._patch, self.module, *arguments, **keywords)

    def install(self) -> None:
        module = self.module
        found = vars(module).get(self._slot(module))
        self._replaced = getattr(found, "__func__", None)  # unbound, or it would keep the module
        vars(module)[self._slot(module)] = self
        # Each of these copies `__dict__`, and the copy must not go on calling this module.
        vars(module).update(
            __deepcopy__=self._copy_deeply,
            __getstate__=self._plain_state,
            _replicate_for_data_parallel=self._plain_replica,
            __prepare_scriptable__=self._undone,  # TorchScript reads only source code
        )

    def undo(self) -> None:
        # For any wrapper that has kept this forward.
        self._serve = functools.partial(_original, self._name)
        state = vars(self.module)
        for name in _ADDED:
            state.pop(name, None)
        if state.get(self._name) is self and self._replaced is None:
            del state[self._name]
        for name, value in state.items():
            if value is self and self._replaced is not None:
                state[name] = MethodType(self._replaced, self.module)
            elif value is self:
                state[name] = self.__wrapped__
            elif callable(value) and getattr(value, "__wrapped__", None) is self:
                functools.update_wrapper(value, self.__wrapped__)

    @property
    def __wrapped__(self) -> MethodType:
        return MethodType(getattr(type(self.module), self._name), self.module)

    @property
    def __func__(self) -> "_Unbound":
        return _Unbound(self)

    def __getattr__(self, name: str) -> Any:
        """It has the name of the method that it stands for, and for torch.export its code."""
        if name not in ("__name__", "__qualname__", "__code__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Forward":
        twin = memo[id(self)] = object.__new__(Forward)
        twin._patch, twin._serve, twin._replaced = self._patch, self._serve, self._replaced
        twin._name, twin._heir = self._name, copy.deepcopy(self._heir, memo)
        twin._module = weakref.ref(copy.deepcopy(self.module, memo))
        self._patch._installed.add(twin)
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.module, self._name)

    def _copy_deeply(self, memo: dict[int, Any]) -> Any:
        module, kind = self.module, self.module.__class__
        if hasattr(kind, "__deepcopy__"):
            return kind.__deepcopy__(module, memo)
        twin = memo[id(module)] = object.__new__(kind)
        twin.__setstate__(copy.deepcopy(kind.__getstate__(module), memo))
        return twin

    def _plain_state(self) -> dict[str, Any]:
        """For pickle and for shallow copies, which are not patched."""
        return _unpatched(self.module.__class__.__getstate__(self.module))

    def _plain_replica(self) -> Any:
        replica = type(self.module)._replicate_for_data_parallel(self.module)
        replica.__dict__ = _unpatched(replica.__dict__)
        return replica

    def _undone(self) -> Any:
        self._patch.count_fallback(self.module, "torch.jit.script took the patch off")
        self.undo()
        return self.module

    def _slot(self, module: nn.Module) -> str:
        return guard.forward_slot(module) if self._name == "forward" else self._name


class _Unbound(guard.Transparent):
    """A Forward as a function of its module, which compressed-tensors and accelerate wrap."""

    __slots__ = ("_forward",)

    def __init__(self, forward: Forward) -> None:
        self._forward = forward

    def __call__(self, module: Any, /, *arguments: Any, **keywords: Any) -> Any:
        return self._forward._serve(self._forward._patch, module, *arguments, **keywords)

    def __get__(self, module: Any, kind: type | None = None) -> Any:
        return self if module is None else MethodType(self, module)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Unbound":
        return self

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._forward.__wrapped__.__func__)

    def __getattr__(self, name: str) -> Any:
        if name not in ("__name__", "__qualname__"):
            raise AttributeError(name)
        return getattr(self._forward, name)


_ADDED = ("__deepcopy__", "__getstate__", "__prepare_scriptable__", "_replicate_for_data_parallel")


def _unpatched(state: dict[str, Any]) -> dict[str, Any]:
    """A forward that something else has wrapped must stay where that looks for it."""
    own = [name for name, value in state.items() if type(value) is Forward and value._name == name]
    return {name: value for name, value in state.items() if name not in (*_ADDED, *own)}


def _without_forwards(state: dict[str, Any]) -> dict[str, Any]:
    return {
        n: value for n, value in _unpatched(state).items() if n not in ("forward", "_old_forward")
    }


def _original(name: str, patch: Patch, module: Any, /, *arguments: Any, **keywords: Any) -> Any:
    return getattr(type(module), name)(module, *arguments, **keywords)
