"""Whether a module is still what it was when its kernel was chosen."""

import functools
from collections.abc import Mapping, Sequence
from types import MethodType
from typing import Any

from torch import nn

from ...errors import UnsupportedError
from ...parts import Paths, tensor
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
        self._modules, self._paths, self._functions = [], Paths(), Functions()
        self._replaced, self._still_called = replaced, still_called
        methods: dict[type, Any] = {}
        for path, names in settings.items():
            kind = type(part := module.get_submodule(path))
            if kind not in methods:
                methods[kind] = methods_of(kind)
                if path or not still_called:
                    self._functions.add_calls_of_module(kind)
            others = tuple(name for name, _ in methods[kind] if name != "forward")
            values = tuple((name, setting(part, name)) for name in names)
            shapes = tuple((n, getattr(p, "shape", None)) for n, p in part._parameters.items())
            self._modules.append((self._paths.place(path), kind, others, values, shapes))
        self._methods = [(kind, name, found) for kind in methods for name, found in methods[kind]]
        if reason := self.change(module):
            raise UnsupportedError(reason)

    def change(self, module: nn.Module) -> str | None:
        modules = self._paths.modules(module)
        for place, kind, others, values, shapes in self._modules:
            if type(part := modules[place]) is not kind:
                return "a module was replaced"
            state = part.__dict__
            for name in others:
                if name in state:
                    return f"a module's {name} was replaced"
            for name, value in values:
                if setting(part, name) != value:
                    return f"{name} was changed"
            for name, shape in shapes:
                if getattr(tensor(part, name), "shape", None) != shape:
                    return f"{name} was added, removed or resized"
            if place and (reason := watchers(part, self._replaced)):
                return reason
            is_skipped = "_kernel_funcs" in state and (place or not self._still_called)
            if is_skipped and (reason := hub.replaced_function(part)):
                return reason
        return self.code_change()

    def code_change(self) -> str | None:
        for kind, name, method in self._methods:
            if getattr(kind, name) is not method:
                return f"{kind.__name__}.{name} was replaced"
        return self._functions.change()


def setting(module: Any, name: str) -> Any:
    """In a form that equals a deep copy's. transformers' GELUs keep their function in `act`."""
    value = getattr(module, name)
    if name != "act":
        return value
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords.get("approximate")
    return value.__func__ if isinstance(value, MethodType) else value
