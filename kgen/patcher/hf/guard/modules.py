"""Whether a module is still what it was when its kernel was chosen."""

import functools
from collections.abc import Mapping, Sequence
from types import MethodType
from typing import Any

from torch import nn

from ...errors import UnsupportedError
from ...parts import tensor
from . import hub
from .forwards import watchers
from .functions import Functions
from .methods import methods_of


class Watch:
    """A module as it was when its kernel was chosen, to tell later whether it still is.

    `settings` names the attributes that matter, by the path of the module that has them, with ""
    for the module itself. The kernel does the work of the others, so they are never called.
    It also does that of transformers' hooks and wrappers that are named in `replaced`.
    With `still_called`, the module's own code runs, and with it whatever that code calls.
    """

    def __init__(
        self,
        module: nn.Module,
        settings: Mapping[str, Sequence[str]],
        replaced: Sequence[str] = (),
        still_called: bool = False,
    ) -> None:
        self._parts, self._replaced, self._functions = [], replaced, Functions()
        self._still_called = still_called
        kinds: dict[type, None] = {}
        for path, names in settings.items():
            part = module.get_submodule(path)
            values = tuple((name, setting(part, name)) for name in names)
            shapes = tuple(
                (name, getattr(p, "shape", None)) for name, p in part._parameters.items()
            )
            steps = tuple(path.split(".")) if path else ()
            self._parts.append((steps, type(part), methods_of(type(part)), values, shapes))
            if path or not still_called:
                kinds[type(part)] = None
        for kind in kinds:
            self._functions.add_calls_of_module(kind)
        if reason := self.change(module):
            raise UnsupportedError(reason)

    def change(self, module: nn.Module) -> str | None:
        for steps, kind, methods, values, shapes in self._parts:
            part: Any = module
            for step in steps:
                part = part._modules.get(step) if part is not None else None
            if type(part) is not kind:
                return "a module was replaced"
            state = part.__dict__
            for name, method in methods:
                if getattr(kind, name) is not method:
                    return f"{kind.__name__}.{name} was replaced"
                if name != "forward" and name in state:
                    return f"a module's {name} was replaced"
            for name, value in values:
                if setting(part, name) != value:
                    return f"{name} was changed"
            for name, shape in shapes:
                if getattr(tensor(part, name), "shape", None) != shape:
                    return f"{name} was added, removed or resized"
            if steps and (reason := watchers(part, self._replaced)):
                return reason
            is_skipped = "_kernel_funcs" in state and (steps or not self._still_called)
            if is_skipped and (reason := hub.replaced_function(part)):
                return reason
        return self._functions.change()


def setting(module: Any, name: str) -> Any:
    """In a form that equals a deep copy's. transformers' GELUs keep their function in `act`."""
    value = getattr(module, name)
    if name != "act":
        return value
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords.get("approximate")
    return value.__func__ if isinstance(value, MethodType) else value
