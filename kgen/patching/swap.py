"""One module's new `forward`, and the tests that tell when it may be used."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import triton
from torch import nn

_INTERPRETED: bool = triton.knobs.runtime.interpret


class UnsupportedError(Exception):
    """Why a module is left as it is."""


class Swap(ABC):
    """Sets `forward` on one instance. Its class, parameters and children stay as they are."""

    parts: Sequence[nn.Module] = ()  # children whose work this kernel does

    def __init__(self, module: Any, kernel_name: str) -> None:
        self.module, self.kernel_name = module, kernel_name

    @abstractmethod
    def forward(self, *arguments: Any, **keywords: Any) -> Any: ...

    def original(self, *arguments: Any, **keywords: Any) -> Any:
        return type(self.module).forward(self.module, *arguments, **keywords)

    def install(self) -> None:
        self.module.forward = self.forward

    def undo(self) -> None:
        if vars(self.module).get("forward") == self.forward:
            del self.module.forward


def require_unpatched(*modules: nn.Module) -> None:
    if any("forward" in vars(module) for module in modules):
        raise UnsupportedError("its forward has been replaced already")


def require_plain(parameters: Iterable[torch.Tensor]) -> None:
    for parameter in parameters:
        if type(parameter) is not nn.Parameter:
            raise UnsupportedError(f"its weights are of type {type(parameter).__name__}")
        if not runs_kernels(parameter):
            raise UnsupportedError(f"its weights are on {parameter.device}")


def runs_kernels(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda or (tensor.is_cpu and _INTERPRETED)


def needs_gradients(*tensors: torch.Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def can_serve(dtype: torch.dtype, x: torch.Tensor, *others: torch.Tensor) -> bool:
    """Whether a kernel for this dtype gives what torch would give for these tensors."""
    return (
        all(t.dtype == dtype and t.device == x.device for t in (x, *others))
        and runs_kernels(x)
        and not needs_gradients(x, *others)
        and not (
            torch.is_autocast_enabled(x.device.type)
            and torch.get_autocast_dtype(x.device.type) != dtype
        )
    )


def has_hooks(*modules: nn.Module) -> bool:
    """A fused kernel never calls these modules, so it must stand aside if someone is watching."""
    return any(module._forward_hooks or module._forward_pre_hooks for module in modules)
