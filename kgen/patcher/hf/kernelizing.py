"""Keeps a patch on as a model goes between `train` and `eval`.

transformers then chooses its kernels from the hub again, and resets each norm's forward.
"""

from functools import partial
from typing import Any

from torch import nn

from ..report import Patch
from . import guard
from .swap import Forward

_METHODS = ("set_use_kernels", "reset_kernels")


def install(patch: Patch, model: nn.Module) -> None:
    for module in model.modules():
        for name in _METHODS:
            if hasattr(type(module), name) and name not in vars(module):
                Forward(patch, module, partial(_keeping_forwards, name), name).install()


def _keeping_forwards(name: str, patch: Patch, model: Any, /, *given: Any, **keywords: Any) -> Any:
    before = {module: vars(module).get(guard.forward_slot(module)) for module in model.modules()}
    try:
        return getattr(type(model), name)(model, *given, **keywords)
    finally:
        for module, forward in before.items():
            if isinstance(forward, Forward) and guard.has_stock_forward(module):
                forward.install()
