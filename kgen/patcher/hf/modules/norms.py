"""Norms on their own: torch's LayerNorm, and any RMSNorm that a part or a probe makes known."""

import inspect
from abc import abstractmethod
from functools import partial
from typing import Any

import torch
from torch import nn

from ... import probes
from ...errors import UnsupportedError
from ...kernels import Entry, request
from ...norm import RMSNorm
from ...report import Patch
from .. import guard
from ..context import Context
from ..swap import Declined, Swap
from ..walk import Walk


def swap_all(walk: Walk) -> None:
    for module in () if walk.training else walk.pending():
        if type(module) is nn.LayerNorm:
            walk.swap(module, LayerNorm)
        elif isinstance(part := walk.context.part_of(module), RMSNorm):
            walk.swap(module, Norm)
        elif part is None and (probed := _probed_part(module, walk.context)):
            walk.swap(module, partial(ProbedNorm, part=probed))


class _Norm(Swap):
    def __init__(self, module: Any, context: Context, entry: Entry, *settings: str) -> None:
        guard.require_stock(module)
        context.require_plain(module.parameters(), offloaded=hasattr(module, "_hf_hook"))
        self._kernels, self._request = context.kernels, request(**entry)
        self.watch = guard.Watch(module, {"": settings})
        dtypes = dict.fromkeys(("dtype", "weight_dtype", "out_dtype"), module.weight.dtype)
        self.kernel_name = self._kernels.require(self._request, **dtypes).name

    @abstractmethod
    def _out_dtype(self, x: torch.Tensor, weight: torch.Tensor) -> torch.dtype | None:
        """What torch would give. None for dtypes that it refuses."""

    def attempt(self, patch: Patch, module: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if len(arguments) != 1 or keywords:
            return Declined("it was called with keywords")
        return self.normalize(patch, arguments, module.weight)

    def normalize(self, patch: Patch, rows: tuple[Any, ...], *vectors: Any) -> Any:
        if reason := guard.tensors(*rows, *vectors) or guard.dtypes(*rows, *vectors):
            return Declined(reason)
        x, weight = rows[0], vectors[0]
        out_dtype = self._out_dtype(x, weight)
        if out_dtype is None or rows[-1].dtype != x.dtype or vectors[-1].dtype != weight.dtype:
            return Declined("its tensors differ in dtype")
        if x.ndim == 0 or x.shape[-1] != weight.shape[0] or rows[-1].shape != x.shape:
            return Declined("its input has the wrong shape")
        dtypes = {"dtype": x.dtype, "weight_dtype": weight.dtype, "out_dtype": out_dtype}
        if isinstance(kernel := self._kernels.get(self._request, **dtypes), str):
            return Declined(kernel)
        patch.count_call(kernel.name)
        return kernel.run(*rows, *vectors)


class LayerNorm(_Norm):
    def __init__(self, module: nn.LayerNorm, context: Context) -> None:
        if module.weight is None or module.weight.ndim != 1:
            raise UnsupportedError("it has no weight, or normalizes over several axes")
        entry = {"family": "layernorm", "hidden_size": len(module.weight), "eps": module.eps}
        entry |= {"bias": False} if module.bias is None else {}
        super().__init__(module, context, entry, "eps", "normalized_shape")

    def attempt(self, patch: Patch, module: Any, /, input: Any) -> Any:
        vectors = [module.weight] if module.bias is None else [module.weight, module.bias]
        return self.normalize(patch, (input,), *vectors)

    def _out_dtype(self, x: torch.Tensor, weight: torch.Tensor) -> torch.dtype | None:
        if x.is_cuda and guard.autocast_dtype(x):
            return torch.float32
        return x.dtype if weight.dtype in (x.dtype, torch.float32) else None


class Norm(_Norm):
    def __init__(self, module: Any, context: Context, **parameters: Any) -> None:
        self.part = context.binder(module).bind(RMSNorm)
        super().__init__(module, context, self.part.entry | parameters, self.part.eps_name)
        context.probe(module, self.part)

    def _out_dtype(self, x: torch.Tensor, weight: torch.Tensor) -> torch.dtype | None:
        return self.part.out_dtype(x, weight)


class ProbedNorm(_Norm):
    def __init__(self, module: Any, context: Context, part: RMSNorm) -> None:
        super().__init__(module, context, part.entry, *plain_attributes(module))

    def _out_dtype(self, x: torch.Tensor, weight: torch.Tensor) -> torch.dtype | None:
        """What it makes of mixed dtypes, or under autocast, was not probed."""
        is_plain = x.dtype == weight.dtype and not torch.is_autocast_enabled(x.device.type)
        return x.dtype if is_plain else None


def plain_attributes(module: Any) -> list[str]:
    """Those that may be settings, in a module whose code is not known."""
    kinds, own = (bool, int, float, str, tuple, type(None)), vars(module)
    return [n for n in own if type(own[n]) in kinds and n != "training" and not n.startswith("_")]


def _probed_part(module: Any, context: Context) -> RMSNorm | None:
    """The part that gives this module's results, if one does."""
    kind, name = type(module), "variance_epsilon" if hasattr(module, "variance_epsilon") else "eps"
    if not (
        (kind is nn.RMSNorm or kind.__module__.startswith("transformers.models."))
        and kind.__name__.endswith("Norm")
        and [(name, p.ndim) for name, p in module.named_parameters()] == [("weight", 1)]
        and not (module._modules or module._buffers)
        and len(inspect.signature(kind.forward).parameters) == 2
        and isinstance(getattr(module, name, None), float)
    ):
        return None
    for offset, rounds_last in ((0, True), (0, False), (1, True)):
        part = RMSNorm(offset, rounds_last, name)
        part.bind(context.binder(module))
        if probes.mismatch(partial(part.probe, module)) is None:
            return part
    return None
