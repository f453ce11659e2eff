"""Tells in a fraction of a step's time that nothing about a model has changed."""

from collections import OrderedDict
from typing import Any

import torch

from ...engine import Snapshot, store
from .. import guard
from ..context import adapter
from ..generation.steps import Steps

_CONTAINERS = (dict, OrderedDict, list)
_OF_OTHER_CALLS = (
    "_backward",
    "_state_dict",
    "_load_state_dict",
    "_forward_hooks_",
    "_forward_pre_hooks_",
)


class Changes:
    """It compares the modules' attributes with copies, which Python does without running any code.

    Only where something differs does the whole inspection have to say whether that matters.
    """

    def __init__(self, module: Any, model: Snapshot, bound: Any) -> None:
        self._modules, self._weights, self._watch = [*module.modules()], model.weights, bound.watch
        configs = {id(c): c for m in self._modules if (c := vars(m).get("config")) is not None}
        states = [getattr(each, "__dict__", {}) for each in (*self._modules, *configs.values())]
        containers = states + [
            value
            for state in states
            for name, value in state.items()
            if type(value) in _CONTAINERS and not name.startswith(_OF_OTHER_CALLS)
        ]
        self._empty = [each for each in containers if not each]  # most are, and need less yet
        self._containers = [each for each in containers if each]
        self._copies = [each.copy() for each in self._containers]
        self._mixers = [*{each[0].kind: each for each in model.mixers}.values()]
        self._layout = self._read()

    def has_any(self) -> bool:
        try:
            if any(self._empty) or self._containers != self._copies:
                return True
        except (
            RuntimeError,
            ValueError,
        ):  # a tensor was replaced, so its values were compared
            return True
        if self._read() != self._layout or guard.context() or self._watch.code_change():
            return True
        return any(adapter(each[0].kind, "loop").fallback_reason([each]) for each in self._mixers)

    def _read(self) -> list[Any]:
        places = (map(read, self._weights) for read in (torch.Tensor.data_ptr, torch.Tensor.stride))
        casts = guard.autocast_dtype(self._weights[0])
        return [*map(list, places), [*map(type, self._modules)], casts]


class CallbackWatch:
    """For one call of `generate`, whose custom callbacks may change the model."""

    def __init__(self, steps: Steps, model: Snapshot, bound: Any) -> None:
        self.key, self._steps, self._bound = graph_key(steps.snapshot), steps, bound
        if any(steps.custom):  # one that replaces a weight must not free it under a graph
            self._storages = [weight.untyped_storage() for weight in model.weights]
            self._changes = Changes(steps.model, model, bound)

    def has_changed(self) -> bool:
        if not (any(self._steps.custom) and self._changes.has_any()):
            return False
        if isinstance(found := self._steps.inspect(), str) or graph_key(found) != self.key:
            return True
        self._changes = Changes(self._steps.model, found, self._bound)
        return False


def graph_key(model: Snapshot) -> object:
    """All that the paged steps' graphs rely on. They have captured the rotary embedding too."""
    rotary = model.rotary or torch.nn.Module()
    numbers = [value for value in vars(rotary).values() if isinstance(value, int | float | list)]
    buffers = [(each.data_ptr(), each.dtype) for each in rotary.buffers()]
    return store.key(model, 0, ()), repr(numbers), buffers
