"""Sees through the wrapper that accelerate leaves on a model's forward for mixed precision.

It runs the forward under autocast, and converts the logits to float32 as `generate` does anyway.
"""

import inspect
from types import SimpleNamespace
from typing import Any

import torch

from .. import guard


def watchers(model: Any, like: torch.Tensor) -> str | None:
    """`guard.watchers`, but it allows autocast to the dtype of `like`, which changes nothing."""
    if not _is_wrapper(forward := _function(model, vars(model).get("forward"))):
        return guard.watchers(model)
    while _is_wrapper(forward):
        inner = forward.__wrapped__.model_forward
        if not guard.is_function(inner, "decorate_autocast", "torch.amp."):
            break
        cells = inspect.getclosurevars(inner).nonlocals
        autocast, forward = cells["autocast_instance"], _function(model, cells["func"])
        casts = autocast._enabled and autocast.device == like.device.type
        if casts and autocast.fast_dtype != like.dtype:
            return "its weights are not in the dtype that it must compute in"
    state = {name: vars(model)[name] for name in ("_forward_hooks", "_forward_pre_hooks")}
    if forward is not type(model).forward:
        state["forward"] = forward
    return guard.watchers(SimpleNamespace(**state))


def _function(model: Any, forward: Any) -> Any:
    return forward.__func__ if inspect.ismethod(forward) and forward.__self__ is model else forward


def _is_wrapper(forward: Any) -> bool:
    return (
        guard.is_function(forward, "forward", "accelerate.utils.operations")
        and type(getattr(forward, "__wrapped__", None)).__name__ == "ConvertOutputsToFp32"
    )
