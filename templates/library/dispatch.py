"""Which way a call goes: straight to its kernels, or through a torch operator."""

import hashlib
import linecache
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import _C
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

_PLAIN_TYPES = frozenset((torch.Tensor, torch.nn.Parameter))
_PLAIN_OR_ABSENT = _PLAIN_TYPES | {type(None)}


def _is_untraced() -> bool:
    """Whether nothing records or transforms operations. It would not see a bare launch."""
    return not (
        is_dynamo_compiling()
        or _C._is_tracing()
        or _C._len_torch_dispatch_stack()
        or forward_ad._current_level >= 0
    )


def _are_ready(dtype: torch.dtype, *tensors: Any) -> bool:
    """Whether a kernel can take them just as they are."""
    for tensor in tensors:
        is_plain = type(tensor) in _PLAIN_TYPES and tensor.dtype is dtype and tensor.is_contiguous()
        if not is_plain or tensor.is_neg() or (tensor.requires_grad and _C.is_grad_enabled()):
            return False
    return True


def _fits(out: Any, dtype: torch.dtype, shape: tuple[int, ...], beside: torch.Tensor) -> bool:
    return _are_ready(dtype, out) and out.shape == shape and out.device == beside.device


def _usual_group(
    group: Any, shapes: dict[str, Any], dtype: torch.dtype, device: torch.device | None
) -> list[Any] | None:
    """A dict's tensors in the order of `shapes`, if they are contiguous and pass every check."""
    if _is_untraced() and type(group) is dict and len(group) == len(shapes):
        tensors: list[Any] = [*map(group.get, shapes)]
        if _are_ready(dtype, *tensors) and [t.shape for t in tensors] == [*shapes.values()]:
            devices = [tensor.device for tensor in tensors]
            return tensors if devices.count(device or devices[0]) == len(devices) else None
    return None


def _is_eager(*tensors: torch.Tensor | None) -> bool:
    """Whether a call may skip torch's dispatcher. A subclass, like DTensor, may have no memory."""
    return _is_untraced() and _PLAIN_OR_ABSENT.issuperset(map(type, tensors))


_FILES = [__file__]  # those whose text this module runs


def _operator(
    name: str,
    schema: str,
    function: Callable[..., Any],
    fake: Callable[..., Any] | None = None,
    gradients: tuple[Callable[..., Any], Callable[..., Any]] | None = None,
) -> Any:
    """A function as one opaque step, so that compiled and exported code runs the same kernels.

    It is named for this module's text. So an exported program finds it wherever the module is
    imported, and only identical copies share it.
    """
    digest = hashlib.sha256()
    for file in _FILES:
        linecache.checkcache(file)  # an earlier import may have left an older text there
        digest.update("".join(linecache.getlines(file)).encode())
    name += "_" + digest.hexdigest()[:12]
    if not hasattr(torch.ops.kgen, name):
        written = re.findall(r"!\)\?? (\w+)", schema)
        step = torch.library.custom_op(
            f"kgen::{name}", function, mutates_args=written, schema=schema
        )
        if fake:
            step.register_fake(fake)
        if gradients:
            step.register_autograd(gradients[1], setup_context=gradients[0])
    return getattr(torch.ops.kgen, name).default
