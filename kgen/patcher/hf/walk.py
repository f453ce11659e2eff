"""Goes through a model, and lets each feature swap the modules that it has kernels for."""

from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

from torch import nn

from ..errors import UnsupportedError
from ..report import Patch
from . import guard, kernelizing
from .context import Context
from .swap import Swap


class Walk:
    def __init__(
        self, model: nn.Module, context: Context, patch: Patch, training: bool, keep_logits: bool
    ) -> None:
        self.model, self.context, self.patch = model, context, patch
        self.training, self.keep_logits = training, keep_logits
        self.names = {module: name for name, module in model.named_modules()}
        self.has_triangles = False  # it is a protein model
        self.swaps: dict[nn.Module, Swap] = {}
        self.taken: set[nn.Module] = set()  # they get no swap, or no second one
        self.covered: set[nn.Module] = set()  # they need none, since their layer runs whole

    def run(self, features: Sequence[ModuleType]) -> Patch:
        """Calls each one's `swap_all`. If anything goes wrong, the model is as it was."""
        try:
            for feature in features:
                getattr(feature, "swap_all", id)(self)
            for module in self.pending():
                if next(module.parameters(recurse=False), None) is not None:
                    where = "for training" if self.training else "here"
                    self.leave(module, f"kgen does not patch {type(module).__name__} {where}")
            self.patch.require_swaps(self.training)
            kernelizing.install(self.patch, self.model)
        except BaseException:
            self.patch.undo()
            raise
        return self.patch

    def pending(self, kind: type = object) -> Iterator[Any]:
        """The modules that nothing has taken, and whose parts are of this kind."""
        modules = (module for module in self.names if module not in self.taken)
        return (module for module in modules if isinstance(self.context.part_of(module), kind))

    def swap(self, module: Any, make: Callable[[Any, Context], Swap | None]) -> Swap | None:
        try:
            if (swap := make(module, self.context)) is None:
                return None
            parts = [module.get_submodule(path) for path in swap.parts]
            guard.require_unpatched(module, *parts)
        except (UnsupportedError, AttributeError) as reason:  # its part may be for another release
            self.leave(module, str(reason))
            return None
        swap.name = name = self.names[module]
        swap.install(self.patch, module)
        self.taken.update([module, *parts])
        self.swaps[module], self.patch.swapped[name] = swap, swap.kernel_name
        self.patch.left.pop(name, None)
        return swap

    def leave(self, module: nn.Module, reason: str) -> None:
        """The first reason stands."""
        if module not in self.covered:
            self.patch.left.setdefault(self.names[module], reason)
