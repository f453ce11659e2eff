"""The format of experts whose weights stay packed."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ..errors import UnsupportedError
from ..parts import Binder
from ..quantized import experts
from ..quantized.modules import PackedWeight
from .experts import Experts, Formula

_TENSORS = ("packed", "scales", "zeros", "order")


class PackedExperts(Experts):
    def bind(self, binder: Binder) -> None:
        stacks = gate_up, down = binder.module.gate_up, binder.module.down
        kind = experts.OrderedGateUp if gate_up.scheme.act_order else PackedWeight
        if (type(gate_up), type(down), down.scheme.act_order) != (kind, PackedWeight, False):
            raise UnsupportedError("its experts' activation orders are not as `load` arranges them")
        size = down.scheme.group_size
        if replace(gate_up.scheme, group_size=size, act_order=False) != down.scheme:
            raise UnsupportedError("its experts' projections differ in more than their group size")
        self.shapes = [(*each.packed.shape[:-1], each.in_features) for each in stacks]
        self.parameters = replace(gate_up.scheme, fp8_activations=False).parameters
        self.parameters |= {} if size == gate_up.scheme.group_size else {"down_group_size": size}
        for name in ("gate_up", "down"):
            binder[name].claim("scheme", weights=["zeros"], others=["packed", "scales", "order"])

    def operands(self, module: Any) -> list[torch.Tensor]:
        stored = [module._modules[s]._buffers[n] for s in ("gate_up", "down") for n in _TENSORS]
        return [each for each in stored if each is not None]

    def small(self, module: Any, formula: Formula, implementation: str) -> nn.Module:
        """This module is of the same release as its kernel."""
        return formula


MODULE = experts.__name__
PARTS = {"PackedExperts": PackedExperts()}
