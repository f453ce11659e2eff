"""A decoder layer's own forward as a few kernels, around transformers' cache and attention."""

import inspect
import sys
from typing import Any

import torch

from ..errors import UnsupportedError
from ..kernels import launcher
from ..layer import Layer
from ..report import Patch
from . import guard
from .context import Context, adapter, checked_tensors
from .swap import Declined, Swap
from .walk import Walk


def swap_all(walk: Walk) -> None:
    for module in () if walk.training else walk.pending(Layer):
        if walk.swap(module, WholeLayer):
            walk.covered.update(module.modules())


class WholeLayer(Swap):
    otherwise: Swap | None = None  # for the calls that it declines

    def __init__(self, module: Any, context: Context) -> None:
        require_recent_transformers()
        binder, self._arguments = context.binder(module), Arguments(module)
        self._layer, self._binding = binder.bind(Layer), binder.binding
        if self._binding.is_sharded:
            raise UnsupportedError("its weights are sharded")
        weights, others = self._binding.tensors(module)
        context.require_plain(weights + others)
        self.watch = context.watch(module, self._binding)
        self._adapter = adapter(self._layer.mixer.kind, "forward")
        self._kernels = context.kernel_set(self._binding.kernels, weights[0].dtype)
        self.kernel_name = self._kernels.names

    def fallback_reason(self, module: Any) -> str | None:
        return super().fallback_reason(module) or checkpoints_itself(module)

    def fall_back(self, patch: Patch, module: Any, /, *arguments: Any, **keywords: Any) -> Any:
        serve = super().fall_back if self.otherwise is None else self.otherwise.serve
        return serve(patch, module, *arguments, **keywords)

    def attempt(self, patch: Patch, module: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if (given := self._arguments.by_name(arguments, keywords)) is None:
            return Declined("it was called with unusual arguments")
        x, layer, inner = given.pop("hidden_states"), self._layer, self._layer.mixer_of(module)
        own = [each for each in [given.pop(name) for name in layer.inputs] if each is not None]
        if isinstance(tensors := checked_tensors(self._binding, module, x), str):
            return Declined(tensors)
        if isinstance(call := self._adapter.parse(layer.mixer, inner, x, given), str):
            return Declined(call)
        if isinstance(found := self._kernels.found(x.dtype), str):
            return Declined(found)
        launch = launcher(found, patch.count_call)
        projected = layer.project(launch, module, x)
        mixed = self._adapter.mix(layer.mixer, launch, inner, projected, call)[0]
        # Gradients may come in through the cache, as in prefix tuning, or the mask or the function.
        # The cache has its new tokens by now, so the layer cannot start again.
        other_dtype = mixed.dtype != x.dtype and f"its attention gives {mixed.dtype}"
        if reason := guard.tensors(x, mixed, *own) or other_dtype:
            patch.count_fallback(module, reason)
            return layer.finish_unfused(
                module, x, self._adapter.output(layer.mixer, inner, mixed), *own
            )
        return layer.finish(launch, module, x, mixed, *own)


class Arguments:
    """They change between releases of transformers, so a swap passes on any."""

    def __init__(self, module: Any) -> None:
        parameters = inspect.signature(type(module).forward).parameters.values()
        named = [p for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD][1:]
        self._names = tuple(p.name for p in named)
        self._defaults = {p.name: p.default for p in named[1:]}

    def by_name(self, arguments: Any, keywords: dict[str, Any]) -> dict[str, Any] | None:
        """With the defaults filled in. None for a call that only the module itself can judge."""
        given = {**dict(zip(self._names, arguments, strict=False)), **keywords}
        complete = {**self._defaults, **given}
        is_renamed = all(name in complete for name in guard.CACHE_NAMES)
        is_sound = len(given) == len(arguments) + len(keywords) and "hidden_states" in given
        return complete if is_sound and not is_renamed else None


def checkpoints_itself(layer: Any) -> str | None:
    is_on = getattr(layer, "gradient_checkpointing", False) and layer.training
    return "its own forward does the checkpointing" if is_on and torch.is_grad_enabled() else None


def require_recent_transformers() -> None:
    """The architectures are tested from that release on."""
    version = sys.modules["transformers"].__version__
    if tuple(map(int, version.split(".")[:2])) < (5, 17):
        raise UnsupportedError(f"whole layers need transformers 5.17 or later, not {version}")
