"""The hooks on one module, and the forwards that it has in place of its class's."""

import functools
import sys
from collections.abc import Sequence
from types import MethodType
from typing import Any

import torch
from torch import nn

from ...errors import UnsupportedError
from . import hub
from .methods import is_named

# Gradient checkpointing leaves this hook on the embedding. It does nothing without gradients.
IDLE_HOOKS = ("make_inputs_require_grads",)


class Transparent:
    """The base of instance forwards that are known to give what the class's own gives."""

    __slots__ = ()


def watchers(module: Any, replaced: Sequence[str] = ()) -> str | None:
    """Who would notice that a module is not called."""
    if module._forward_hooks or module._forward_pre_hooks:
        for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values()):
            if torch.compiler.is_compiling() or not (is_named(hook, replaced) or _is_idle(hook)):
                return "a hook is on a module that is fused away"
    if "forward" not in module.__dict__ or isinstance(module.__dict__["forward"], Transparent):
        return None
    slot = forward_slot(module)
    forward = module.__dict__[slot]
    is_ours = isinstance(
        forward.__func__ if isinstance(forward, MethodType) else forward, Transparent
    )
    if not (is_ours or _is_stock(module, forward) or is_named(forward, replaced)):
        return "a module that is fused away has another forward"
    if slot != "forward" and not _only_moves_inputs(module._hf_hook):
        return "accelerate offloads a module that is fused away"
    return None


def _is_idle(hook: Any) -> bool:
    """Once asked for hidden states or attentions, transformers leaves its hooks for both on."""
    if not is_named(hook, ("output_capturing_hook",)):
        return False
    key = hook.__closure__[hook.__code__.co_freevars.index("key")].cell_contents
    return key not in (hook.__globals__["_active_collector"].get() or ())


def forward_slot(module: nn.Module) -> str:
    """The attribute that does a module's work. accelerate's hooks wrap the one that they found."""
    forward = module.__dict__.get("forward")
    wrapper = forward.func if isinstance(forward, functools.partial) else None
    return "_old_forward" if getattr(wrapper, "__module__", "") == "accelerate.hooks" else "forward"


def has_stock_forward(module: nn.Module) -> bool:
    forward = module.__dict__.get(forward_slot(module))
    return forward is None or _is_stock(module, forward)


def _is_stock(module: nn.Module, forward: Any) -> bool:
    if getattr(forward, "__self__", None) is not module:
        return False
    return forward.__func__ is type(module).forward or hub.is_default_kernel(module, forward)


def _only_moves_inputs(hook: Any) -> bool:
    """To the device of the weights, where a kernel needs them to be anyway."""
    is_aligning = type(hook) is sys.modules["accelerate.hooks"].AlignDevicesHook
    return is_aligning and not (hook.offload or hook.io_same_device)


def require_unpatched(*modules: nn.Module) -> None:
    if not all(map(has_stock_forward, modules)):
        raise UnsupportedError("its forward has been replaced already")
