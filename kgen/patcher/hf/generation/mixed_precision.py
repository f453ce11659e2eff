"""Sees through the wrappers that accelerate and TRL leave on a model's forward.

The first runs it under autocast, and converts the logits to float32 as `generate` does anyway.
The second only passes on the calls of `generate`.
"""

import inspect
from types import SimpleNamespace
from typing import Any

import torch

from .. import guard
from ..context import OTHER_DTYPE


def computing_dtype(model: Any, like: torch.Tensor) -> torch.dtype | str:
    """That of its products, or else who would notice that its forward is not called."""
    forward = own = _function(model, vars(model).get("forward"))
    dtype = guard.autocast_dtype(like)
    while True:
        if guard.is_function(forward, "_fused_forward", "trl."):
            forward = _function(model, _cells(forward)["original_forward"])
        elif guard.is_function(inner := _wrapped(forward), "decorate_autocast", "torch.amp."):
            cells = _cells(inner)
            cast, forward = cells["autocast_instance"], _function(model, cells["func"])
            if cast.device == like.device.type:
                dtype = cast.fast_dtype if cast._enabled else None
        else:
            break
    state = {name: vars(model)[name] for name in ("_forward_hooks", "_forward_pre_hooks")}
    state |= {} if forward is type(model).forward else {"forward": forward}
    if reason := guard.watchers(model if forward is own else SimpleNamespace(**state)):
        return reason
    dtype = dtype or like.dtype
    return dtype if like.dtype in (dtype, torch.float32) else OTHER_DTYPE


def _cells(function: Any) -> dict[str, Any]:
    return dict(inspect.getclosurevars(function).nonlocals)


def _function(model: Any, forward: Any) -> Any:
    return forward.__func__ if inspect.ismethod(forward) and forward.__self__ is model else forward


def _wrapped(forward: Any) -> Any:
    is_wrapper = guard.is_function(forward, "forward", "accelerate.utils.operations")
    converter: Any = getattr(forward, "__wrapped__", None) if is_wrapper else None
    return converter.model_forward if type(converter).__name__ == "ConvertOutputsToFp32" else None
