"""The format of experts whose weights stay packed."""

from dataclasses import replace
from typing import Any

import torch

from ..errors import UnsupportedError
from ..parts import Binder
from ..quantized import experts
from ..quantized.modules import PackedWeight
from .experts import SETTINGS, Experts, read_form

_TENSORS = ("packed", "scales", "zeros", "row_scales")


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
        self.form = read_form(binder)
        self.parameters = self.form | replace(gate_up.scheme, fp8_activations=False).parameters
        self.parameters |= {} if size == gate_up.scheme.group_size else {"down_group_size": size}
        for name in ("gate_up", "down"):
            others = ["packed", "scales", "row_scales", "order"]
            binder[name].claim("scheme", weights=["zeros"], others=others)
        binder.claim(*SETTINGS, weights=["gate_up_bias", "down_bias"])

    def operands(self, module: Any) -> list[torch.Tensor]:
        stored = []
        for name in ("gate_up", "down"):
            held = module._modules[name]._buffers
            stored += [*map(held.get, _TENSORS), module._parameters[f"{name}_bias"], held["order"]]
        return [each for each in stored if each is not None]

    def probe(self, module: Any) -> None:
        """This module is of the same release as its kernel."""


MODULE = experts.__name__
PARTS = {"PackedExperts": PackedExperts()}
