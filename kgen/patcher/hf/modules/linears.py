"""A linear layer on its own, or several of one input as one launch."""

from collections.abc import Sequence
from typing import Any

import torch

from ...errors import UnsupportedError
from ...linear import Linear
from ...linear.projection import Projection
from ...parts import Binding
from ...report import Patch
from .. import guard
from ..context import Context
from ..swap import Declined, Swap
from ..walk import Walk


def swap_all(walk: Walk) -> None:
    for module in () if walk.training or walk.has_triangles else walk.pending(Linear):
        if hasattr(module, "in_features"):  # a router is more than its product
            walk.swap(module, SingleLinear)


class Stack(Swap):
    """It stands for the linear layers of one projection."""

    def __init__(
        self,
        module: Any,
        context: Context,
        binding: Binding,
        projection: Projection,
        **options: bool,
    ) -> None:
        self._binding, self._projection, self._kernels = binding, projection, context.kernels
        members: Sequence[Any] = projection.members(module)
        if not projection.is_fused:
            raise UnsupportedError("its projections are packed so that each needs a launch")
        weights, others = binding.tensors(module)
        context.require_plain(weights + others, any(hasattr(m, "_hf_hook") for m in members))
        self.watch = context.watch(module, binding, **options)
        self.parts = [path for path in binding.claims if path]
        (self._request,) = binding.kernels
        kernel = self._kernels.require(self._request, dtype=projection.linear.dtype)
        if len(members) > 1 and kernel.format < 2:
            raise UnsupportedError(f"{kernel.name} takes one weight; render it again")
        self.kernel_name = kernel.name

    def product(self, patch: Patch, module: Any, x: Any) -> torch.Tensor | Declined:
        weights, others = self._binding.tensors(module)
        reason = guard.tensors(x, *weights, *others) or guard.dtypes(x, *weights)
        if reason := reason or self._binding.fallback_reason(module):
            return Declined(reason)
        dtype = guard.autocast_dtype(x) or x.dtype
        packed = self._projection.members(module) if others else []
        if any(each.dtype != dtype for each in (*weights, *packed)):
            return Declined(f"its weights are not {dtype}, which it must compute in")
        if x.ndim == 0 or x.shape[-1] != self._projection.k:
            return Declined("its input has the wrong shape")
        if isinstance(kernel := self._kernels.get(self._request, dtype=dtype), str):
            return Declined(kernel)
        patch.count_call(kernel.name)
        y: torch.Tensor = self._projection(
            lambda _, *given: kernel.run(*given), module, x.to(dtype)
        )
        return y


class SingleLinear(Stack):
    def __init__(self, module: Any, context: Context) -> None:
        binder = context.binder(module, ranks=1)
        super().__init__(module, context, binder.binding, Projection(binder, "", early_loads=False))

    def attempt(self, patch: Patch, module: Any, /, input: Any) -> Any:
        return self.product(patch, module, input)
