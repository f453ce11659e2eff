"""A norm and an MLP on their own, which also serve under autocast and beside adapters."""

from typing import Any

import torch

from .. import probes
from ..architectures import Architecture
from ..kernels import Kernels, request
from ..linears import settings
from ..plan import Layer
from ..report import Patch
from ..swap import Declined
from . import guard, plan, sizes


class Norm(guard.TrainingSwap):
    def __init__(self, module: Any, kernels: Kernels, architecture: Architecture) -> None:
        self.watch_over(module, {"": (architecture.eps_name,)})
        probes.require_norm(module, kernels, architecture)
        eps, dtype = getattr(module, architecture.eps_name), module.weight.dtype
        self._request = request(**plan.norm_kernel(architecture, len(module.weight), eps))
        self._kernels, self._rounds_last = kernels, architecture.rounds_last
        self.kernel_name = name_of(kernels, self._request, dtype, "weight_dtype", "out_dtype")

    def attempt(self, patch: Patch, module: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if len(arguments) != 1 or keywords:
            return Declined("it was called with keywords")
        (x,), weight = arguments, module.weight
        if reason := guard.tensors(x, weight):
            return Declined(reason)
        if x.shape[-1:] != weight.shape:
            return Declined("its input has the wrong shape")
        out_dtype = x.dtype if self._rounds_last or weight.dtype == x.dtype else torch.float32
        dtypes = {"dtype": x.dtype, "weight_dtype": weight.dtype, "out_dtype": out_dtype}
        return self.launch(patch, self._kernels.get(self._request, **dtypes), x, weight)


class GatedMlp(guard.TrainingSwap):
    """`down_proj` stays a module of its own."""

    def __init__(self, module: Any, kernels: Kernels, layer: Layer) -> None:
        self._names, entry = layer.architecture.gate_up, plan.mlp_kernel(layer)
        linears = [getattr(module, name) for name in self._names]
        sizes.require_fit(linears, entry)
        self.parts = (*self._names, layer.architecture.activation)
        self.watch_over(module, {p: settings(module.get_submodule(p)) for p in ("", *self.parts)})
        probes.require_mlp(module, kernels, layer.architecture, layer.activation)
        self._kernels, self._request = kernels, request(**entry)
        self.kernel_name = name_of(kernels, self._request, linears[0].weight.dtype)

    def attempt(self, patch: Patch, module: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if len(arguments) != 1 or keywords:
            return Declined("it was called with keywords")
        (x,), operands = arguments, sizes.operands([getattr(module, n) for n in self._names])
        dtype = guard.computing_dtype(x, [tensor for group in operands for tensor in group])
        if isinstance(dtype, str):
            return Declined(dtype)
        if x.shape[-1:] != operands[0][0].shape[1:]:
            return Declined("its input has the wrong shape")
        gated = self.launch(patch, self._kernels.get(self._request, dtype=dtype), x, *operands)
        return gated if isinstance(gated, Declined) else module.down_proj(gated)


def name_of(kernels: Kernels, wanted: str, dtype: torch.dtype, *others: str) -> str:
    """A folder may have only the kernel that autocast will call for, in place of float32's."""
    for each in (dtype, torch.bfloat16, torch.float16) if dtype == torch.float32 else ():
        found = kernels.get(wanted, **dict.fromkeys(("dtype", *others), each))
        if not isinstance(found, str):
            return found.name
    return kernels.require(wanted, **dict.fromkeys(("dtype", *others), dtype)).name
