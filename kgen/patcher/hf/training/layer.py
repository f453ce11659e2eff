"""A whole decoder layer, whose norms and adds go into its products.

So the normalized rows are not saved, which is most of what it gains over its modules' own swaps.
"""

from typing import Any

from ...kernels import KernelSet, launcher, names_of
from ...layer import Layer
from ...report import Patch
from ..context import Context, adapter
from ..guard import autocast_dtype
from ..layers import Arguments, checkpoints_itself
from ..swap import Declined
from . import listing
from .swap import TrainingSwap, tensors, with_backward


class WholeLayer(TrainingSwap):
    def __init__(self, module: Any, context: Context) -> None:
        binder, self._arguments = context.binder(module, ranks=1), Arguments(module)
        self._layer = binder.bind(Layer)
        self._adapter = adapter(self._layer.mixer.kind, "forward")
        served = with_backward(binder.binding.kernels)
        self.watch_over(module, context, binder.binding)
        dtype = binder.binding.tensors(module)[0][0].dtype
        self._kernels = KernelSet(context.kernels, served, dtype)
        self.kernel_name = self._kernels.names

    def count_fallback(self, patch: Patch, module: Any, reason: str) -> None:
        """Its modules then take their own kernels, and count their own fallbacks."""
        listing.as_left(patch, self.name, reason)

    def fallback_reason(self, module: Any) -> str | None:
        return super().fallback_reason(module) or checkpoints_itself(module)

    def attempt(self, patch: Patch, module: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if (given := self._arguments.by_name(arguments, keywords)) is None:
            return Declined("it was called with unusual arguments")
        x, layer, inner = given.pop("hidden_states"), self._layer, self._layer.mixer_of(module)
        if reason := tensors(x, *(weights := self._binding.tensors(module)[0])):
            return Declined(reason)
        if (
            any(each.dtype != x.dtype for each in weights)
            or (autocast_dtype(x) or x.dtype) != x.dtype
        ):
            return Declined("its residual stream is not in the dtype of its products")
        if isinstance(call := self._adapter.parse(layer.mixer, inner, x, given), str):
            return Declined(call)
        if isinstance(found := self._kernels.found(x.dtype), str):
            return Declined(found)
        listing.as_running(patch, self.name, names_of(found), with_parts=True)
        launch = launcher(found, patch.count_call)
        projected = layer.project(launch, module, x)
        mixed = self._adapter.mix(layer.mixer, launch, inner, projected, call)[0]
        del projected  # or it would stay until the layer's end
        return layer.finish(launch, module, x, mixed)
