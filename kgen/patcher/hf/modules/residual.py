"""Fuses a decoder layer's first residual add with the norm that follows it."""

import contextlib
from typing import Any

from ...errors import UnsupportedError
from ...layer import Layer, normalized
from ...report import Patch
from .. import guard
from ..context import Context
from ..layers import Arguments, WholeLayer, checkpoints_itself
from ..swap import Declined, Swap
from ..walk import Walk
from .norms import Norm


def swap_all(walk: Walk) -> None:
    for module in () if walk.training else walk.names:
        layer = walk.context.part_of(module)
        if not (type(layer) is Layer and _adds_then_normalizes(layer)):
            continue
        if isinstance(whole := walk.swaps.get(module), WholeLayer):
            with contextlib.suppress(UnsupportedError):
                whole.otherwise = FusedResidual(module, walk.context)
        else:
            walk.swap(module, FusedResidual)


class FusedResidual(Swap):
    """For a layer that cannot run whole, such as one with an adapter on a projection."""

    def __init__(self, module: Any, context: Context) -> None:
        guard.require_stock(module)
        self._layer: Any = context.part_of(module)
        name = self._layer.ffn_branch.before
        norm = context.binder(module)[name].module
        self._norm = Norm(norm, context, family="fused_add_rmsnorm", residual="return")
        self.kernel_name, self._arguments = self._norm.kernel_name, Arguments(module)
        self.watch = guard.Watch(module, {"": (), name: [self._norm.part.eps_name]})
        context.probe(module, self._layer)

    def fallback_reason(self, module: Any) -> str | None:
        return super().fallback_reason(module) or checkpoints_itself(module)

    def attempt(self, patch: Patch, module: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if (given := self._arguments.by_name(arguments, keywords)) is None:
            return Declined("it was called with unusual arguments")
        first, second = self._layer.mixer_branch, self._layer.ffn_branch
        x, weight = given.pop("hidden_states"), getattr(module, second.before).weight
        if reason := guard.tensors(x, weight):
            return Declined(reason)

        y, _ = getattr(module, first.body)(
            hidden_states=normalized(module, first.before, x), **given
        )
        if isinstance(fused := self._norm.normalize(patch, (y, x), weight), Declined):
            patch.count_fallback(module, fused.reason)
            return self._layer.finish_unfused(module, x, y)
        return fused[1] + getattr(module, second.body)(fused[0])


def _adds_then_normalizes(layer: Layer) -> bool:
    first, second = layer.mixer_branch, layer.ffn_branch
    others = (first.after, first.dropout, second.after, second.dropout, layer.multiplier)
    return bool(second.before) and not any(others)
