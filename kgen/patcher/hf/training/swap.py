"""What the swaps of training share: a guard that admits gradients, and kernels that have them."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from ...errors import UnsupportedError
from ...kernels import Found, Kernels, request
from ...parts import Binding
from ...report import Patch
from .. import fsdp, guard
from ..context import OTHER_DTYPE, Context
from ..guard.backward import backward_hooks
from ..recomputation import Recomputed
from ..swap import Declined
from . import listing

_WITHOUT_BACKWARD = {
    "moe": "experts",
    "router": "experts",
    "mamba2": "the kernels of Mamba-2",
    "short_conv": "the kernels of a short convolution",
    "quantized_gemm": "quantized weights",
    "gated_delta_net": "the kernels of a delta net",
}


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
        return OTHER_DTYPE
    return cast or x.dtype


def with_backward(requests: Iterable[str]) -> dict[str, str]:
    """The kernel that trains in each one's place. No batch is so small that early loads gain."""
    found = {}
    for wanted in requests:
        entry = {key: value for key, value in json.loads(wanted).items() if key != "early_loads"}
        if kind := _WITHOUT_BACKWARD.get(entry["family"]):
            raise UnsupportedError(f"{kind} have no backward pass")
        found[wanted] = request(**entry, backward=True)
    return found


def name_of(kernels: Kernels, wanted: str, dtype: torch.dtype, *others: str) -> str:
    """A folder may have only the kernel that autocast will call for, in place of float32's."""
    for each in (dtype, torch.bfloat16, torch.float16) if dtype == torch.float32 else ():
        found = kernels.get(wanted, **dict.fromkeys(("dtype", *others), each))
        if not isinstance(found, str):
            return found.name
    return kernels.require(wanted, **dict.fromkeys(("dtype", *others), dtype)).name


class TrainingSwap(Recomputed):
    """Its weights may be anywhere when it is made, since a trainer moves and shards them later."""

    def watch_over(self, module: Any, context: Context, binding: Binding, **options: bool) -> None:
        """All but the module itself are fused away."""
        self._binding, self.watch = binding, context.watch(module, binding, **options)

    def fallback_reason(self, module: Any) -> str | None:
        if reason := super().fallback_reason(fsdp.unwrapped(module)):
            return reason
        fused = self._binding.paths.modules(module)[1:]
        return backward_hooks(*fused) or self._binding.fallback_reason(module)

    def count_fallback(self, patch: Patch, module: Any, reason: str) -> None:
        listing.as_left(patch, self.name, reason)
        patch.count_fallback(module, reason)

    def launch(self, patch: Patch, kernel: Found | str, _: str, /, *arguments: Any) -> Any:
        """With its first two arguments, it is a Launch for a part that has one kernel."""
        if isinstance(kernel, str):
            return Declined(kernel)
        patch.count_call(kernel.name)
        listing.as_running(patch, self.name, kernel.name)
        return kernel.run(*arguments)
