"""A layer's experts, which checkpoints hold one by one and the model in two stacks."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from ..quantized.experts import PackedExperts
from ..quantized.modules import PackedWeight
from .errors import CheckpointError
from .files import Stored
from .formats import Repacked, StoredWeight

_PROJECTIONS = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))  # of one expert
_Weight = Stored | StoredWeight


class StoredExperts:
    """Their tensors are claimed and checked at once, and read later."""

    def __init__(
        self,
        path: str,
        module: Any,
        claim: Callable[[str, int, int], _Weight],
        is_stored: Callable[[str], bool],
    ) -> None:
        """`claim` takes a projection's path, rows and columns, and `is_stored` a weight's name."""
        self._module = module
        self._count, hidden, inner = module.down_proj.shape
        self.size = 3 * self._count * hidden * inner
        names = _PROJECTIONS[is_stored(f"{path}.0.w1.weight")]
        shapes = ((inner, hidden), (inner, hidden), (hidden, inner))
        self._weights = [
            claim(f"{path}.{expert}.{name}", n, k)
            for expert in range(self._count)
            for name, (n, k) in zip(names, shapes, strict=True)
        ]

        form, *others = {
            w.form.packing if isinstance(w, StoredWeight) else None for w in self._weights
        }
        if others:
            raise CheckpointError(f"the experts of {path} are not all quantized alike")
        if form and form.act_order:
            raise CheckpointError(f"{path} has an activation order, which kgen's experts lack")
        if form and inner % form.scale_rows:
            raise CheckpointError(f"{path} has {inner} rows, in blocks of {form.scale_rows}")
        self._form = form

    def read(self, device: torch.device, dtype: torch.dtype) -> nn.Module:
        """The module that belongs in the model, with its weights."""
        module, weights = self._module, self._weights
        gate_up = self._stack([w for i, w in enumerate(weights) if i % 3 < 2], device, dtype)
        down = self._stack(weights[2::3], device, dtype)
        if self._form is not None:
            halves = (PackedWeight(self._form, *Repacked(*t), dtype) for t in (gate_up, down))
            return PackedExperts(module, *halves)
        module.gate_up_proj = nn.Parameter(gate_up[0], module.gate_up_proj.requires_grad)
        module.down_proj = nn.Parameter(down[0], module.down_proj.requires_grad)
        return module

    def _stack(
        self, weights: Sequence[_Weight], device: torch.device, dtype: torch.dtype
    ) -> list[Any]:
        """Each of their tensors as `[count, rows, columns]`, filled in place to save memory."""
        stacks: list[Any] = []
        for index, weight in enumerate(weights):
            parts: Sequence[torch.Tensor | None]
            if isinstance(weight, StoredWeight):
                parts = weight.read(device, dtype)
            else:
                parts = [weight.read().to(dtype).to(device)]
            stacks = stacks or [
                p if p is None else p.new_empty(len(weights), *p.shape) for p in parts
            ]
            for stack, part in zip(stacks, parts, strict=True):
                if part is not None:
                    stack[index] = part
        return [s if s is None else s.view(self._count, -1, s.shape[-1]) for s in stacks]
