"""The norms, linear layers and MLPs of transformers' language models."""

import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from kgen.models.architectures import ARCHITECTURES, Architecture
from kgen.patching.residual import FusedResidual
from kgen.patching.sources import Source
from kgen.patching.stack import Stack
from kgen.patching.swap import Swap, can_serve, has_hooks, require_plain

_SILU_CLASSES = ("SiLU", "SiLUActivation")


def swap_for(module: Any, source: Source) -> Swap | None:
    if type(module) is nn.Linear:
        return Linear(module, source)
    architecture, role = _identify(module)
    if architecture is None:
        return None
    if role == "RMSNorm":
        return Norm(module, source, architecture)
    if role == "Attention":
        return SharedInput(module, [module.q_proj, module.k_proj, module.v_proj], source)
    if role == "MLP" and type(module.act_fn).__name__ in _SILU_CLASSES:
        return SiluMlp(module, source)
    if role == "MLP":
        return SharedInput(module, [module.gate_proj, module.up_proj], source)
    if role == "DecoderLayer" and not architecture.gemma_style:
        norm = module.post_attention_layernorm
        if _identify(norm) == (architecture, "RMSNorm"):
            return FusedResidual(module, source, _norm_parameters(norm, architecture))
    return None


def _identify(module: nn.Module) -> tuple[Architecture | None, str]:
    """Only transformers' very own classes: a subclass or a namesake may compute something else."""
    kind = type(module)
    for architecture in ARCHITECTURES.values():
        if kind.__module__.startswith(f"transformers.models.{architecture.class_prefix.lower()}."):
            return architecture, kind.__name__.removeprefix(architecture.class_prefix)
    return None, ""


def _norm_parameters(norm: Any, architecture: Architecture) -> dict[str, Any]:
    require_plain([norm.weight])
    eps = norm.eps if architecture.gemma_style else norm.variance_epsilon
    shape = {"hidden_size": len(norm.weight), "dtype": norm.weight.dtype, "eps": eps}
    return shape | architecture.norm_parameters


class Norm(Swap):
    def __init__(self, module: Any, source: Source, architecture: Architecture) -> None:
        kernel = source.find("rmsnorm", **_norm_parameters(module, architecture))
        super().__init__(module, kernel.name)
        self._run, self._dtype = kernel.run, module.weight.dtype

    def forward(self, hidden_states: torch.Tensor) -> Any:
        if can_serve(self._dtype, hidden_states, self.module.weight):
            return self._run(hidden_states, self.module.weight)
        return self.original(hidden_states)


class Linear(Swap):
    def __init__(self, module: nn.Linear, source: Source) -> None:
        require_plain(self._operands(module))
        (n, k), self._dtype = module.weight.shape, module.weight.dtype
        kernel = source.find("gemm", n=n, k=k, dtype=self._dtype, bias=module.bias is not None)
        super().__init__(module, kernel.name)
        self._run, self._shapes = kernel.run, [t.shape for t in self._operands(module)]

    def forward(self, input: torch.Tensor) -> Any:
        operands = self._operands(self.module)
        # The shape can change, as when tokens are added to a vocabulary.
        if can_serve(self._dtype, input, *operands) and [t.shape for t in operands] == self._shapes:
            return self._run(input, *operands)
        return self.original(input)

    @staticmethod
    def _operands(module: Any) -> list[torch.Tensor]:
        return [module.weight] if module.bias is None else [module.weight, module.bias]


class _Stacked(Swap):
    def __init__(
        self, module: Any, linears: Sequence[nn.Module], source: Source, **parameters: Any
    ) -> None:
        self.parts, self.stack = linears, Stack(linears, source, **parameters)
        super().__init__(module, self.stack.kernel.name)

    def install(self) -> None:
        self.stack.join()
        super().install()

    def undo(self) -> None:
        super().undo()
        self.stack.separate()


class SiluMlp(_Stacked):
    """`silu(gate_proj(x)) * up_proj(x)` as one kernel."""

    def __init__(self, module: Any, source: Source) -> None:
        super().__init__(module, [module.gate_proj, module.up_proj], source, epilogue="silu_mul")
        self._fused = (module.gate_proj, module.up_proj, module.act_fn)

    def forward(self, x: torch.Tensor) -> Any:
        mlp = self.module
        intact = (mlp.gate_proj, mlp.up_proj, mlp.act_fn) == self._fused  # no adapter added since
        gated = self.stack.run(x) if intact and not has_hooks(*self._fused) else None
        return self.original(x) if gated is None else mlp.down_proj(gated)


class _Scope(threading.local):
    """Within a SharedInput's forward: the input of its stack's last run, and the results."""

    shared: "dict[Stack, tuple[torch.Tensor, Sequence[torch.Tensor]]] | None" = None


_scope = _Scope()


class SharedInput(_Stacked):
    """Projections of one input, like q, k and v. The first to be called computes them all."""

    def __init__(self, module: Any, linears: Sequence[nn.Module], source: Source) -> None:
        super().__init__(module, linears, source)
        self._slices = [_Slice(linear, self.stack, index) for index, linear in enumerate(linears)]

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.original(*arguments, **keywords)
        outer, _scope.shared = _scope.shared, {}
        try:
            return self.original(*arguments, **keywords)
        finally:
            _scope.shared = outer

    def install(self) -> None:
        super().install()
        for part in self._slices:
            part.install()

    def undo(self) -> None:
        for part in self._slices:
            part.undo()
        super().undo()


class _Slice(Swap):
    def __init__(self, linear: nn.Module, stack: Stack, index: int) -> None:
        super().__init__(linear, stack.kernel.name)
        self._stack, self._index = stack, index

    def forward(self, input: torch.Tensor) -> Any:
        if torch.compiler.is_compiling() or _scope.shared is None:
            return self.original(input)
        known = _scope.shared.get(self._stack)
        if known is None or known[0] is not input:
            result = self._stack.run(input)
            if result is None:
                return self.original(input)
            known = _scope.shared[self._stack] = (input, result.split(self._stack.widths, dim=-1))
        return known[1][self._index]
