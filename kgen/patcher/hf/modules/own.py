"""Any class of module, served by one kernel that its user names."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ...kernels import Entry, request
from ...parts import Part
from ...report import Patch
from .. import guard
from ..context import Context
from ..swap import Declined, Swap
from ..walk import Walk
from .norms import plain_attributes


@dataclass
class OwnKernel(Part):
    """Its `run` takes the place of the module's forward, so it must compute the same."""

    entry: Callable[[Any], Entry]  # for a module: as in a manifest, but for the dtype
    # From the module and a call's arguments to the kernel's. The first one's dtype is the kernel's.
    arguments: Callable[..., Sequence[Any]] = lambda module, *given: given


def swap_all(walk: Walk) -> None:
    for module in walk.pending(OwnKernel):
        walk.swap(module, lambda module, context: _Own(module, context, walk.model))


class _Own(Swap):
    def __init__(self, module: Any, context: Context, model: Any) -> None:
        guard.require_stock(*module.modules())
        context.require_plain(module.parameters())
        self._part, self._kernels = context.part_of(module), context.kernels
        settings = {path: plain_attributes(each) for path, each in module.named_modules()}
        self.watch, self.parts = guard.Watch(module, settings), [p for p in settings if p]
        entry, weights = self._part.entry(module), (*module.parameters(), *model.parameters())
        dtype = next((w.dtype for w in weights if w.is_floating_point()), torch.get_default_dtype())
        self._request, self._has_backward = request(**entry), entry.get("backward", False)
        self.kernel_name = self._kernels.require(self._request, dtype=dtype).name

    def attempt(self, patch: Patch, module: Any, /, *given: Any, **keywords: Any) -> Any:
        if keywords:
            return Declined("it was called with keywords")
        arguments = self._part.arguments(module, *given)
        tensors = [each for each in arguments if isinstance(each, torch.Tensor)]
        with torch.set_grad_enabled(torch.is_grad_enabled() and not self._has_backward):
            reason = guard.tensors(arguments[0], *tensors) or guard.dtypes(arguments[0])
        if reason or guard.autocast_dtype(arguments[0]):
            return Declined(reason or "autocast is on")
        if isinstance(kernel := self._kernels.get(self._request, dtype=arguments[0].dtype), str):
            return Declined(kernel)
        try:
            result = kernel.run(*arguments)
        except (TypeError, ValueError) as error:  # a file checks its arguments before it launches
            return Declined(f"{kernel.name} refuses its arguments: {error}")
        patch.count_call(kernel.name)
        return result
