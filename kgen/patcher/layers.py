"""Modules that one kernel serves whole: linear layers and norms."""

from abc import abstractmethod
from typing import Any

import torch
from torch import nn

from . import guard, linears, probes
from .architectures import Architecture
from .kernels import Kernels, request
from .report import Patch
from .stack import Stack
from .swap import Declined, Swap


class Linear(Swap):
    def __init__(self, module: nn.Module, kernels: Kernels) -> None:
        self._stack = Stack([module], kernels)
        self.watch = guard.Watch(module, {"": linears.settings(module)})
        self.kernel_name = self._stack.kernel.name

    def attempt(self, patch: Patch, module: Any, /, input: Any) -> Any:
        return self._stack.run(patch, [module], input)


class _Norm(Swap):
    def __init__(self, module: Any, kernels: Kernels, wanted: str, *settings: str) -> None:
        guard.require_stock(module)
        guard.require_plain(module.parameters(), offloaded=hasattr(module, "_hf_hook"))
        self._kernels, self._request = kernels, wanted
        self.watch, dtype = guard.Watch(module, {"": settings}), module.weight.dtype
        found = kernels.require(wanted, dtype=dtype, weight_dtype=dtype, out_dtype=dtype)
        self.kernel_name = found.name

    @abstractmethod
    def _out_dtype(self, x: torch.Tensor, weight: torch.Tensor) -> torch.dtype | None:
        """What torch would give. None for dtypes that it refuses."""

    def normalize(self, patch: Patch, rows: tuple[Any, ...], *vectors: Any) -> Any:
        reason = guard.tensors(*rows, *vectors) or guard.dtypes(*rows, *vectors)
        if reason is not None:
            return Declined(reason)
        x, weight = rows[0], vectors[0]
        out_dtype = self._out_dtype(x, weight)
        if out_dtype is None or rows[-1].dtype != x.dtype or vectors[-1].dtype != weight.dtype:
            return Declined("its tensors differ in dtype")
        if x.ndim == 0 or x.shape[-1] != weight.shape[0] or rows[-1].shape != x.shape:
            return Declined("its input has the wrong shape")
        dtypes = {"dtype": x.dtype, "weight_dtype": weight.dtype, "out_dtype": out_dtype}
        kernel = self._kernels.get(self._request, **dtypes)
        if isinstance(kernel, str):
            return Declined(kernel)
        patch.count_call(kernel.name)
        return kernel.run(*rows, *vectors)


class LayerNorm(_Norm):
    def __init__(self, module: nn.LayerNorm, kernels: Kernels) -> None:
        if module.weight is None or module.weight.ndim != 1:
            raise guard.UnsupportedError("it has no weight, or normalizes over several axes")
        form = {
            "hidden_size": len(module.weight),
            "eps": module.eps,
            "bias": module.bias is not None,
        }
        super().__init__(module, kernels, request("layernorm", **form), "eps", "normalized_shape")

    def attempt(self, patch: Patch, module: Any, /, input: Any) -> Any:
        vectors = [module.weight] if module.bias is None else [module.weight, module.bias]
        return self.normalize(patch, (input,), *vectors)

    def _out_dtype(self, x: torch.Tensor, weight: torch.Tensor) -> torch.dtype | None:
        if x.is_cuda and guard.autocast_dtype(x):
            return torch.float32
        return x.dtype if weight.dtype in (x.dtype, torch.float32) else None


class OneInputNorm(_Norm):
    def attempt(self, patch: Patch, module: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if len(arguments) != 1 or keywords:
            return Declined("it was called with keywords")
        return self.normalize(patch, arguments, module.weight)


class Norm(OneInputNorm):
    """An RMSNorm of transformers, or with `family` the same after a residual add."""

    def __init__(
        self,
        module: Any,
        kernels: Kernels,
        architecture: Architecture,
        family: str = "rmsnorm",
        **parameters: Any,
    ) -> None:
        self._rounds_last = architecture.rounds_last
        form = {"hidden_size": len(module.weight), "eps": getattr(module, architecture.eps_name)}
        wanted = request(family, **form, **architecture.norm_parameters, **parameters)
        super().__init__(module, kernels, wanted, architecture.eps_name)
        probes.require_norm(module, kernels, architecture)

    def _out_dtype(self, x: torch.Tensor, weight: torch.Tensor) -> torch.dtype | None:
        return x.dtype if self._rounds_last or weight.dtype == x.dtype else torch.float32
