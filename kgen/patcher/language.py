"""The attention projections and the MLPs of transformers' language models."""

import threading
from collections.abc import Sequence
from typing import Any

from torch import nn

from . import decoder_layer, guard, probes
from .anatomy import activation_of
from .architectures import Architecture, identify
from .kernels import Kernels
from .layers import Norm
from .linears import settings
from .report import Patch
from .sparse_mlp import SparseMlp
from .stack import Stack
from .swap import Declined, Forward, Swap


def swap_for(module: Any, kernels: Kernels) -> Swap | None:
    architecture, role = identify(module)
    if architecture is None:
        return None
    if role == "RMSNorm":
        return Norm(module, kernels, architecture)
    if role == "Attention" and len(architecture.qkv) > 1:
        return SharedInput(module, architecture.qkv, "hidden_states", kernels)
    if role == "MLP" and len(architecture.gate_up) > 1:
        if activation_of(module.act_fn) == "silu":
            return SiluMlp(module, kernels, architecture)
        return SharedInput(module, architecture.gate_up, "x", kernels)
    if role == "SparseMoeBlock":
        sparse = SparseMlp(module, kernels, architecture)
        probes.require_experts(module, kernels)
        return sparse
    return decoder_layer.swap_for(module, kernels, architecture) if role == "DecoderLayer" else None


class _Stacked(Swap):
    def __init__(
        self,
        module: Any,
        names: Sequence[str],
        kernels: Kernels,
        still_called: bool = False,
        **parameters: Any,
    ) -> None:
        guard.require_stock(module)
        self._names = tuple(names)
        self._stack = Stack(self._linears(module), kernels, **parameters)
        self.kernel_name, paths = self._stack.kernel.name, ("", *self.parts)
        watched = {path: settings(module.get_submodule(path)) for path in paths}
        self.watch = guard.Watch(module, watched, still_called=still_called)

    def _linears(self, module: Any) -> list[Any]:
        return [getattr(module, name) for name in self._names]


class SiluMlp(_Stacked):
    """`silu(gate_proj(x)) * up_proj(x)` as one kernel."""

    parts = ("gate_proj", "up_proj", "act_fn")

    def __init__(self, module: Any, kernels: Kernels, architecture: Architecture) -> None:
        guard.require_stock(module.act_fn)
        super().__init__(module, self.parts[:2], kernels, epilogue="silu_mul")
        probes.require_mlp(module, kernels, architecture, "silu")

    def attempt(self, patch: Patch, module: Any, /, x: Any) -> Any:
        gated = self._stack.run(patch, self._linears(module), x)
        return gated if isinstance(gated, Declined) else module.down_proj(gated)


class _Scope(threading.local):
    """Within a SharedInput's forward: its input, and each projection with its result."""

    def __init__(self) -> None:
        self.input: Any = None
        self.results: Sequence[tuple[nn.Module, Any]] = ()


_scope = _Scope()


class SharedInput(_Stacked):
    """Projections of a module's input, like q, k and v. Each then only hands over its result."""

    def __init__(
        self, module: Any, names: Sequence[str], input_name: str, kernels: Kernels
    ) -> None:
        self.parts, self._input_name = names, input_name
        super().__init__(module, names, kernels, still_called=True)

    def attempt(self, patch: Patch, module: Any, /, *arguments: Any, **keywords: Any) -> Any:
        x, linears = (
            arguments[0] if arguments else keywords.get(self._input_name),
            self._linears(module),
        )
        result = self._stack.run(patch, linears, x)
        if isinstance(result, Declined):
            return result
        widths = self._stack.widths
        _scope.input, _scope.results = x, tuple(zip(linears, result.split(widths, -1), strict=True))
        try:
            return type(module).forward(module, *arguments, **keywords)
        finally:
            _scope.input, _scope.results = None, ()

    def install(self, patch: Patch, module: nn.Module) -> None:
        super().install(patch, module)
        for linear in self._linears(module):
            Forward(patch, linear, _hand_over).install()


def _hand_over(patch: Patch, module: Any, /, input: Any) -> Any:
    for linear, result in _scope.results:
        if linear is module and input is _scope.input:
            return result
    return type(module).forward(module, input)
