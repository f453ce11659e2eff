"""The experts after a router of their own, for the calls that a whole layer declines."""

from functools import partial
from typing import Any

from ...ffn.routed import RoutedExperts
from ...ffn.router import TopKRouter
from ...kernels import launcher
from ...report import Patch
from .. import guard
from ..context import Context, checked_tensors
from ..swap import Declined, Swap
from ..walk import Walk


def swap_all(walk: Walk) -> None:
    for parent in () if walk.training else walk.names:
        children = dict(parent.named_children())
        routers = [m for m in children.values() if isinstance(walk.context.part_of(m), TopKRouter)]
        if routers and "experts" in children and parent.experts not in walk.taken:
            walk.swap(parent.experts, partial(ChosenExperts, routers[0]))


class ChosenExperts(Swap):
    def __init__(self, router: Any, module: Any, context: Context) -> None:
        binder, chooser = context.binder(module, ranks=1), context.binder(router).bind(TopKRouter)
        self._experts, self._binding = RoutedExperts(binder, chooser), binder.binding
        self._widths = (self._experts.width, chooser.top_k, chooser.top_k)
        weights, others = self._binding.tensors(module)
        context.require_plain(weights + others)
        self.watch = context.watch(module, self._binding)
        self.parts = [path for path in self._binding.claims if path]
        self._kernels = context.kernel_set(self._binding.kernels, self._experts.dtype(module))
        self.kernel_name = self._kernels.names

    def attempt(self, patch: Patch, module: Any, /, *given: Any, **keywords: Any) -> Any:
        if keywords or len(given) != 3:
            return Declined("it was called with unusual arguments")
        x, experts, scores = given
        if isinstance(tensors := checked_tensors(self._binding, module, x), str):
            return Declined(tensors)
        if reason := guard.tensors(x, experts, scores):
            return Declined(reason)
        if [each.shape for each in given] != [(len(x), width) for width in self._widths]:
            return Declined("its input has the wrong shape")
        if x.dtype != self._experts.dtype(module):
            return Declined("its tensors differ in dtype")
        if isinstance(found := self._kernels.found(x.dtype), str):
            return Declined(found)
        launch = launcher(found, patch.count_call)
        return self._experts(launch, module, (x, experts.int(), scores.float()))
