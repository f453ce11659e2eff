"""Gives the loop peft's live LoRA layers, each as its base layer with an adapter as a child."""

from typing import Any

from torch import nn

from ...errors import UnsupportedError
from ...linear.lora import Adapter
from .. import guard
from ..walk import Walk
from . import adapters


def swap_all(walk: Walk) -> None:
    walk.context.with_adapter = with_adapter


def with_adapter(layer: Any) -> Any:
    (name, *others), scales = adapters.state(layer)
    base = layer._modules["base_layer"]
    if type(layer).__name__ != "Linear" or base._modules or layer.fan_in_fan_out:
        raise UnsupportedError("an adapter that is not merged is on no linear layer")
    if others:
        raise UnsupportedError("several adapters are active and not merged")
    if name in layer.lora_variant or layer.lora_bias[name]:
        raise UnsupportedError("an adapter that is not merged is no plain LoRA")
    A, B, dropout = (layer._modules[f"lora_{part}"][name] for part in ("A", "B", "dropout"))
    if {type(A), type(B)} != {nn.Linear} or type(dropout) not in (nn.Identity, nn.Dropout):
        raise UnsupportedError("a module of an adapter was replaced")
    if dropout.training and getattr(dropout, "p", 0):
        raise UnsupportedError("dropout is on")
    if A.weight.dtype != B.weight.dtype or A.bias is not None or B.bias is not None:
        raise UnsupportedError("a weight of an adapter was replaced")
    if reason := guard.watchers(A) or guard.watchers(B) or guard.watchers(dropout):
        raise UnsupportedError(reason)
    return adapters.with_children(base, {"lora": Adapter(A.weight, B.weight, float(scales[name]))})
