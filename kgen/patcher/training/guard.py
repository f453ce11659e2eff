"""What the guard admits in training: gradients, and the classes that FSDP2 gives to modules."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from .. import guard
from ..kernels import Found
from ..report import Patch
from ..swap import Declined, Swap


def tensors(*values: Any) -> str | None:
    with torch.no_grad():
        return guard.tensors(*values) or guard.dtypes(*values)


def computing_dtype(x: torch.Tensor, weights: Sequence[torch.Tensor]) -> torch.dtype | str:
    """That of a product of these, or why no kernel takes them. Autocast casts float32 down."""
    if reason := tensors(x, *weights):
        return reason
    cast = guard.autocast_dtype(x)
    admitted = (cast, torch.float32) if cast else (x.dtype,)
    if any(tensor.dtype not in admitted for tensor in (x, *weights)):
        return "its weights are not in the dtype that it must compute in"
    return cast or x.dtype


def unwrapped(module: Any) -> Any:
    """`fully_shard` gives a module a subclass. This is the same state under its own class."""
    first, *others = type(module).__bases__
    if first.__name__ != "FSDPModule" or not is_of_fsdp(first):
        return module
    twin: Any = object.__new__(others[0])
    object.__setattr__(twin, "__dict__", module.__dict__)
    return twin


def is_of_fsdp(thing: Any) -> bool:
    return str(getattr(thing, "__module__", "")).startswith("torch.distributed.fsdp")


def _child(module: Any, steps: Sequence[str]) -> Any:
    """`get_submodule` would take a twentieth of the host's time in a forward pass."""
    for step in steps:
        module = module._modules[step]
    return module


class TrainingSwap(Swap):
    """Its weights may be anywhere when it is made, since a trainer moves and shards them later."""

    name: str  # of its module in the model

    def watch_over(
        self, module: nn.Module, settings: Mapping[str, Sequence[str]], still_called: bool = False
    ) -> None:
        """All but the module itself are fused away."""
        self._fused = tuple(tuple(path.split(".")) for path in settings if path)
        guard.require_stock(*map(module.get_submodule, settings))
        self.watch = guard.Watch(module, settings, still_called=still_called)

    def objection(self, module: Any) -> str | None:
        reason = super().objection(unwrapped(module))
        return reason or guard.backward_hooks(*[_child(module, each) for each in self._fused])

    def count_fallback(self, patch: Patch, module: Any, reason: str) -> None:
        patch.list_as_left(self.name, reason)
        patch.count_fallback(module, reason)

    def launch(self, patch: Patch, kernel: Found | str, *arguments: Any) -> Any:
        if isinstance(kernel, str):
            return Declined(kernel)
        patch.count_call(kernel.name)
        patch.list_as_running(self.name, kernel.name)
        return kernel.run(*arguments)
