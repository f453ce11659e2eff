"""A sparse MLP on its own, for the calls that a whole layer declines."""

from typing import Any

from . import guard, mixture
from .anatomy import activation_of
from .architectures import Architecture
from .kernels import Kernels, KernelSet
from .report import Patch
from .swap import Declined, Swap


class SparseMlp(Swap):
    """A shared expert is called as the module that it is, so it keeps its own kernels."""

    def __init__(self, mlp: Any, kernels: Kernels, architecture: Architecture) -> None:
        settings = mixture.expected_modules(mlp, architecture)
        guard.require_stock(*map(mlp.get_submodule, settings))
        self._sizes = mixture.measure(mlp, activation_of(mlp.experts.act_fn))
        self._kernels = KernelSet(kernels, self._sizes.kernels(), mlp.gate.weight.dtype)
        self.kernel_name, self.watch = self._kernels.names, guard.Watch(mlp, settings)
        self.parts = [path for path in settings if path]

    def attempt(self, patch: Patch, mlp: Any, /, hidden_states: Any) -> Any:
        x, found = hidden_states, mixture.find(mlp)
        reason = guard.tensors(x, *found.plain, *found.packed) or guard.dtypes(x)
        if reason := reason or mixture.objection(mlp):
            return Declined(reason)
        dtypes = {guard.autocast_dtype(x) or x.dtype, x.dtype, *(t.dtype for t in found.plain)}
        if len(dtypes) > 1:
            return Declined("its weights are not in the dtype that it must compute in")
        if x.ndim != 3 or x.shape[2] != self._sizes.hidden:
            return Declined("its input has the wrong shape")
        launch = self._kernels.launcher(x.dtype, patch.count_call)
        if isinstance(launch, str):
            return Declined(launch)
        if not self._sizes.shared:
            return found.run(launch, x)
        shared = mlp.shared_expert(x.reshape(-1, x.shape[2]))
        if reason := guard.tensors(x, shared):  # such as one with an adapter in training
            return Declined(reason)
        return found.run(launch, x, shared.to(x.dtype).view(x.shape))
