"""Who would notice that a module has no part in the backward pass."""

from typing import Any

from torch.nn.modules import module as every_module


def backward_hooks(*fused: Any) -> str | None:
    if every_module._global_backward_hooks or every_module._global_backward_pre_hooks:
        return "a global hook is registered"
    has_any = any(module._backward_hooks or module._backward_pre_hooks for module in fused)
    return "a backward hook is on a module that is fused away" if has_any else None
