"""A call's tensors, and what is active around it."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
import triton
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.nn.modules import module as every_module
from torch.utils._device import DeviceContext

from ...errors import UnsupportedError
from ...tracing import untraced

CACHE_NAMES = ("cache", "past_key_values")  # of that argument. The second is the older one
_INTERPRETED: bool = triton.knobs.runtime.interpret
_PLAIN_TYPES = (torch.Tensor, nn.Parameter)
_EXPORTED_TYPES = (*_PLAIN_TYPES, FakeTensor, FunctionalTensor, nn.Buffer)  # as Dynamo sees one
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def context() -> str | None:
    """Whatever watches or transforms torch's operations would miss those that a kernel replaces."""
    if every_module._global_forward_hooks or every_module._global_forward_pre_hooks:
        return "a global hook is registered"
    if forward_ad._current_level >= 0:
        return "forward-mode differentiation is on"
    if torch._C._are_functorch_transforms_active():
        return "a transform like vmap is active"
    if torch.compiler.is_dynamo_compiling() or torch.compiler.is_exporting():
        return None  # these record each kernel as one operator
    if torch._C._is_tracing():
        return "torch.jit is tracing"
    if torch._C._len_torch_dispatch_stack():
        return "a dispatch mode, like that of make_fx, is active"
    for level in range(torch._C._len_torch_function_stack()):
        if type(torch._C._get_function_stack_at(level)) is not DeviceContext:
            return "a torch function mode is active"
    return None


def tensors(first: Any, *others: Any) -> str | None:
    """They must be plain, dense, on one device that runs kernels, and need no gradients."""
    known = _EXPORTED_TYPES if torch.compiler.is_compiling() else _PLAIN_TYPES
    device: Any = getattr(first, "device", None)
    differentiates = torch.is_grad_enabled()
    for tensor in (first, *others):
        if type(tensor) not in known:
            return f"an argument or weight is a {type(tensor).__name__}"
        if tensor.layout != torch.strided or tensor.is_nested:
            return "a tensor is sparse or nested"
        if tensor.device != device:
            return "its tensors are on different devices"
        if differentiates and tensor.requires_grad:
            return "gradients are needed"
    return None if runs_kernels(first) else f"its tensors are on {device.type}, which it cannot use"


def dtypes(*values: torch.Tensor) -> str | None:
    for tensor in values:
        if tensor.dtype not in _DTYPES:
            return f"a tensor is {tensor.dtype}"
    return None


def autocast_dtype(x: torch.Tensor) -> torch.dtype | None:
    kind = "cuda" if x.is_cuda else "cpu"
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def runs_kernels(tensor: torch.Tensor) -> bool:
    return _is_recent(tensor.device.index) if tensor.is_cuda else tensor.is_cpu and _INTERPRETED


@untraced
def _is_recent(gpu: int) -> bool:
    return _capability(gpu) >= (8, 0)


_capability = functools.cache(torch.cuda.get_device_capability)


def require_plain(parameters: Iterable[torch.Tensor], offloaded: bool = False) -> None:
    """Weights that are `offloaded` come to their device only for a call."""
    for parameter in parameters:
        if type(parameter) not in _PLAIN_TYPES:
            raise UnsupportedError(f"its weights are of type {type(parameter).__name__}")
        if not (runs_kernels(parameter) or (offloaded and parameter.is_meta)):
            older = ", which is older than sm_80" * parameter.is_cuda
            raise UnsupportedError(f"its weights are on {parameter.device}{older}")
