"""The projections of an attention module or an MLP that share their input."""

import threading
from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import nn

from ...ffn.dense import GatedMlp
from ...linear.projection import Projection
from ...mixers.attention import Attention
from ...report import Patch
from ..context import Context
from ..swap import Declined, Forward
from ..walk import Walk
from .linears import Stack


def swap_all(walk: Walk) -> None:
    for module in () if walk.training else walk.pending():
        part = walk.context.part_of(module)
        if isinstance(part, Attention) and len(part.qkv) > 1:
            walk.swap(module, partial(SharedInput, names=part.qkv, input_name="hidden_states"))
        elif isinstance(part, GatedMlp) and len(part.gate_up) > 1:
            activation = walk.context.part_of(getattr(module, part.activation or "", None))
            shared = partial(SharedInput, names=part.gate_up, input_name="x")
            walk.swap(module, SiluMlp if getattr(activation, "name", None) == "silu" else shared)


class SiluMlp(Stack):
    """`silu(gate_proj(x)) * up_proj(x)` as one kernel."""

    def __init__(self, module: Any, context: Context) -> None:
        binder = context.binder(module, ranks=1)
        mlp = binder.part(GatedMlp)
        mlp.bind_gating(binder, early_loads=False)
        super().__init__(module, context, binder.binding, mlp.gating)
        self._down = mlp.down

    def attempt(self, patch: Patch, module: Any, /, x: Any) -> Any:
        gated = self.product(patch, module, x)
        return gated if isinstance(gated, Declined) else getattr(module, self._down)(gated)


class _Scope(threading.local):
    """Within a SharedInput's forward: its input, and each projection with its result."""

    def __init__(self) -> None:
        self.input: Any = None
        self.results: Sequence[tuple[nn.Module, Any]] = ()


_scope = _Scope()


class SharedInput(Stack):
    """The module's own forward runs, and each projection then only hands over its result."""

    def __init__(
        self, module: Any, context: Context, names: Sequence[str], input_name: str
    ) -> None:
        binder, self._input_name = context.binder(module, ranks=1), input_name
        binder.claim()
        projection = Projection(binder, *names, early_loads=False)
        super().__init__(module, context, binder.binding, projection, still_called=True)

    def attempt(self, patch: Patch, module: Any, /, *arguments: Any, **keywords: Any) -> Any:
        x = arguments[0] if arguments else keywords.get(self._input_name)
        if isinstance(y := self.product(patch, module, x), Declined):
            return y
        linears, results = self._projection.members(module), y.split(self._projection.widths, -1)
        _scope.input, _scope.results = x, tuple(zip(linears, results, strict=True))
        try:
            return type(module).forward(module, *arguments, **keywords)
        finally:
            _scope.input, _scope.results = None, ()

    def install(self, patch: Patch, module: nn.Module) -> None:
        super().install(patch, module)
        for linear in self._projection.members(module):
            Forward(patch, linear, _hand_over).install()


def _hand_over(patch: Patch, module: Any, /, input: Any) -> Any:
    for linear, result in _scope.results:
        if linear is module and input is _scope.input:
            return result
    return type(module).forward(module, input)
