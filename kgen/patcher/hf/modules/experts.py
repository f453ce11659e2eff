"""A mixture of experts on its own, for the calls that a whole layer declines."""

from typing import Any

from ...ffn.experts import Mixture
from ...kernels import launcher
from ...report import Patch
from .. import guard
from ..context import Context, checked_tensors
from ..swap import Declined, Swap
from ..walk import Walk


def swap_all(walk: Walk) -> None:
    for module in () if walk.training else walk.pending(Mixture):
        walk.swap(module, Routed)


class Routed(Swap):
    """A shared expert is called as the module that it is, so it keeps its own kernels."""

    def __init__(self, module: Any, context: Context) -> None:
        binder = context.binder(module, ranks=1)
        self._mixture, self._binding = binder.part(Mixture), binder.binding
        self._mixture.bind_routed(binder)
        weights, others = self._binding.tensors(module)
        context.require_plain(weights + others)
        self.watch = context.watch(module, self._binding)
        self.parts = [path for path in self._binding.claims if path]
        self._kernels = context.kernel_set(self._binding.kernels, weights[0].dtype)
        self.kernel_name = self._kernels.names

    def attempt(self, patch: Patch, module: Any, /, hidden_states: Any) -> Any:
        if isinstance(tensors := checked_tensors(self._binding, module, x := hidden_states), str):
            return Declined(tensors)
        if x.ndim != 3 or x.shape[2] != self._mixture.hidden:
            return Declined("its input has the wrong shape")
        if isinstance(found := self._kernels.found(x.dtype), str):
            return Declined(found)
        launch = launcher(found, patch.count_call)
        if not self._mixture.shared:
            return self._mixture.routed(launch, module, x)
        shared = module.shared_expert(x.reshape(-1, x.shape[2]))
        if reason := guard.tensors(x, shared):  # such as one with an adapter in training
            return Declined(reason)
        return self._mixture.routed(launch, module, x, shared.to(x.dtype).view(x.shape))
