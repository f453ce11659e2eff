"""Sees through peft's LoRA layers: each is its base layer, with any live adapter as a child."""

import sys
from typing import Any

from torch import nn

from ...errors import UnsupportedError
from ...linear.lora import Adapter
from .. import guard
from ..walk import Walk

_HOME = "peft.tuners.lora.layer"
_LAYERS = ("Linear", "Embedding", "ParamWrapper")
# Merging folds all that these do into the base layer's weight.
_VARIANTS = ("DoraLinearVariant", "DoraEmbeddingVariant")


def swap_all(walk: Walk) -> None:
    walk.context.adapters = sys.modules[__name__]


def base_view(module: Any, *paths: str) -> Any:
    """The module with each base layer in the place of its LoRA layer, or else UnsupportedError.

    It looks only below `paths`, if there are any. The view shares all weights, and is to be read
    but not called. A module without adapters is its own view.
    """
    while _is_of_peft(module):
        if reason := _fallback_reason(module):
            raise UnsupportedError(reason)
        module = _with_adapter(module) if _live(module) else module._modules["base_layer"]
    children, views = module._modules, {}
    below = {first: rest for first, _, rest in (path.partition(".") for path in paths if path)}
    for name in below or children:
        if (child := children.get(name)) is None or not child._modules:
            continue
        if (view := base_view(child, below.get(name, ""))) is not child:
            views[name] = view
    return with_children(module, children | views) if views else module


def adapted(view: Any) -> list[str]:
    return [path for path, _ in view.named_modules() if path.endswith(".lora")]


def state(module: Any) -> object:
    """All of a module of peft's that its view depends on."""
    if not _is_of_peft(module):
        return None
    return _fallback_reason(module) or (_live(module), dict(module.scaling))


def _fallback_reason(module: Any) -> str | None:
    """Why a module of peft's may do more than LoRA does."""
    kind = type(module)
    if kind.__module__ != _HOME or kind.__name__ not in _LAYERS:
        return f"it has a {kind.__module__}.{kind.__name__}, which is no plain LoRA layer"
    if not _is_stock(kind.forward, f"{kind.__name__}.forward"):
        return f"peft's {kind.__name__}.forward was replaced"
    check = getattr(getattr(module, "_check_forward_args", None), "__func__", None)
    if not _is_stock(check, *(f"{n}._check_forward_args" for n in ("LoraLayer", kind.__name__))):
        return "peft's _check_forward_args was replaced"
    if module.disable_adapters and module.merged:  # its forward then unmerges it
        return "its adapters are disabled while they are merged"
    for variant in map(type, getattr(module, "lora_variant", {}).values()):
        if variant.__name__ not in _VARIANTS or not variant.__module__.startswith("peft."):
            return f"its adapter has a {variant.__name__}"
    return guard.watchers(module, guard.IDLE_HOOKS)  # `adapter_names` arrives through a hook


def _live(layer: Any) -> list[str]:
    """The adapters that its forward would add."""
    active = () if layer.merged or layer.disable_adapters else layer.active_adapters
    return [name for name in active if name in layer.scaling]


def _with_adapter(layer: Any) -> Any:
    (name, *others), base = _live(layer), layer._modules["base_layer"]
    if type(layer).__name__ == "ParamWrapper":
        raise UnsupportedError("an adapter that is not merged is on its experts or its router")
    if type(layer).__name__ != "Linear" or base._modules or layer.fan_in_fan_out:
        raise UnsupportedError("an adapter that is not merged is on no linear layer")
    if others:
        raise UnsupportedError("several adapters are active and not merged")
    if name in layer.lora_variant or layer.lora_bias[name]:
        raise UnsupportedError("an adapter that is not merged is no plain LoRA")
    A, B, dropout = (layer._modules[f"lora_{part}"][name] for part in ("A", "B", "dropout"))
    if {type(A), type(B)} != {nn.Linear} or type(dropout) not in (nn.Identity, nn.Dropout):
        raise UnsupportedError("a module of an adapter was replaced")
    if dropout.training and getattr(dropout, "p", 0):
        raise UnsupportedError("dropout is on")
    if A.weight.dtype != B.weight.dtype or A.bias is not None or B.bias is not None:
        raise UnsupportedError("a weight of an adapter was replaced")
    if reason := guard.watchers(A) or guard.watchers(B) or guard.watchers(dropout):
        raise UnsupportedError(reason)
    return with_children(base, {"lora": Adapter(A.weight, B.weight, float(layer.scaling[name]))})


def _is_of_peft(module: Any) -> bool:
    return type(module).__module__.startswith("peft.")


def _is_stock(function: Any, *names: str) -> bool:
    """A replacement can copy a function's name and module, but not those of its code."""
    is_named = hasattr(function, "__code__") and function.__code__.co_qualname in names
    return is_named and function.__globals__.get("__name__") == _HOME


def with_children(module: Any, children: dict[str, Any]) -> Any:
    twin = object.__new__(type(module))
    state, slot = vars(twin), guard.forward_slot(module)
    state.update(vars(module), _modules=children)
    if slot in state and guard.has_stock_forward(module):
        state[slot] = guard.Transparent()  # bound to another module, it would look foreign
    return twin
