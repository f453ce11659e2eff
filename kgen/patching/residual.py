"""Fuses the residual add after attention with the norm that follows it.

A decoder layer's arguments change from one release of transformers to the next, so its `forward`
is not rewritten here. It runs as it is, on a stand-in for `self` that catches the one add.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from kgen.patching.sources import Source
from kgen.patching.swap import Swap, UnsupportedError, can_serve, has_hooks

# (branch, residual) -> (their normalized sum, their sum), or None to leave both steps to torch.
AddAndNorm = Callable[[torch.Tensor, torch.Tensor], tuple[torch.Tensor, torch.Tensor] | None]


class FusedResidual(Swap):
    def __init__(self, layer: Any, source: Source, norm_parameters: dict[str, Any]) -> None:
        kernel = source.find("fused_add_rmsnorm", residual="return", **norm_parameters)
        super().__init__(layer, kernel.name)
        self._run, self._norm = kernel.run, layer.post_attention_layernorm
        self._dtype = norm_parameters["dtype"]
        if not _adds_then_normalizes(layer):
            raise UnsupportedError("its forward does not add and normalize in the usual way")

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        layer = self.module
        intact = layer.post_attention_layernorm is self._norm and not has_hooks(self._norm)
        if torch.compiler.is_compiling() or not intact:
            return self.original(*arguments, **keywords)
        return _Interception(layer, self._add_and_norm).forward(*arguments, **keywords)

    def _add_and_norm(self, branch: torch.Tensor, residual: torch.Tensor) -> Any:
        weight = self._norm.weight
        if branch.shape == residual.shape and can_serve(self._dtype, branch, residual, weight):
            return self._run(branch, residual, weight)
        return None


@dataclass
class _Branch:
    """Attention's output. All that can be done with it is `residual + branch`."""

    value: torch.Tensor
    add: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

    def __radd__(self, residual: torch.Tensor) -> torch.Tensor:
        return self.add(self.value, residual)


class _Interception:
    """One call of a layer's forward, with its add and the norm after it done by `add_and_norm`."""

    def __init__(self, layer: Any, add_and_norm: AddAndNorm) -> None:
        self._layer, self._add_and_norm = layer, add_and_norm
        self._fused: tuple[torch.Tensor, torch.Tensor] | None = None

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        stand_in = _altered(
            self._layer, self_attn=self._attend, post_attention_layernorm=self._norm
        )
        return type(stand_in).forward(stand_in, *arguments, **keywords)

    def _attend(self, *arguments: Any, **keywords: Any) -> tuple[Any, ...]:
        output, *others = self._layer.self_attn(*arguments, **keywords)
        return (_Branch(output, self._add), *others)

    def _add(self, branch: torch.Tensor, residual: torch.Tensor) -> torch.Tensor:
        self._fused = self._add_and_norm(branch, residual)
        return residual + branch if self._fused is None else self._fused[1]

    def _norm(self, x: torch.Tensor) -> Any:
        if self._fused is not None and x is self._fused[1]:
            return self._fused[0]
        return self._layer.post_attention_layernorm(x)


def _altered(layer: Any, **attributes: Any) -> Any:
    """A shallow copy of the layer, in which these hide the submodules of the same names."""
    result = object.__new__(type(layer))
    vars(result).update(vars(layer), **attributes)
    return result


@torch.no_grad()
def _adds_then_normalizes(layer: Any) -> bool:
    """Try it on toy submodules, so that an unusual forward is found out beforehand."""
    toy = _altered(
        layer,
        input_layernorm=lambda x: 2 * x,
        self_attn=lambda hidden_states, **_: (3 * hidden_states, None),
        mlp=lambda x: 5 * x,
        gradient_checkpointing=False,
    )
    call = _Interception(toy, lambda branch, x: (11 * (branch + x), branch + x))
    try:
        return float(call.forward(torch.ones(1, device="cpu"))) == (1 + 2 * 3) * (1 + 11 * 5)
    except (AttributeError, TypeError, ValueError):
        return False
