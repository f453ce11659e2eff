"""Linear layers as a GEMM sees them, whether their weights are plain, sharded or packed."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from . import guard, shards
from .quantized.modules import PackedLinear
from .quantized.packing import Packing
from .quantized.stacking import Weights


def is_linear(module: Any) -> bool:
    return is_plain(module) or type(module) is PackedLinear


def is_plain(module: Any) -> bool:
    """compressed-tensors keeps the class, but has other tensors in the place of the weight."""
    return type(module) is nn.Linear and hasattr(module, "weight")


def packing(linear: Any) -> Packing | None:
    return linear.packing if type(linear) is PackedLinear else None


def shape(linear: Any) -> tuple[int, ...]:
    """Of its whole weight."""
    if type(linear) is PackedLinear:
        return (*linear.packed.shape[:-1], linear.in_features)
    return tuple(linear.weight.shape)


def local_shape(linear: Any) -> tuple[int, ...]:
    """Of what this GPU has of it."""
    return shape(linear) if packing(linear) else tuple(shards.local(linear.weight).shape)


def dtype(linear: Any) -> torch.dtype:
    """That it computes in."""
    found: torch.dtype = linear.dtype if type(linear) is PackedLinear else linear.weight.dtype
    return found


def settings(module: Any) -> tuple[str, ...]:
    """Those that its kernel was chosen by, beyond the shapes of its parameters."""
    if type(module) is PackedLinear:
        return ("packing", "order_digest", "in_features", "out_features")
    return ("act",) if "act" in vars(module) else ()


def weights(linears: Sequence[Any]) -> Weights:
    forms = {(each.order_digest, each.scales.dtype) for each in linears if packing(each)}
    return Weights(tuple(map(packing, linears)), are_alike=len(forms) <= 1)


def operands(
    linears: Sequence[Any], plain: list[Any], packed: list[Any], local: bool = True
) -> list[Any]:
    """What a GEMM takes after its input, for linears that share a launch.

    It adds the tensors that must be in the activations' dtype to `plain`, and the rest to `packed`.
    With `local`, a sharded one is this GPU's shard.
    """
    found, names = [], ["weight", "bias"]
    if type(linears[0]) is PackedLinear:
        names, buffers = ["bias"], [linear._buffers for linear in linears]
        for name in ("packed", "scales", "zeros", "order"):
            if buffers[0][name] is not None:
                group = [each[name] for each in buffers]
                (plain if name == "zeros" else packed).extend(group)
                found.append(group[0] if len(group) == 1 or name == "order" else group)
    for name in names:
        if (first := guard.parameter(linears[0], name)) is not None:
            group = [first, *[guard.parameter(linear, name) for linear in linears[1:]]]
            if local and shards.is_sharded(first):
                group = [shards.local(tensor) for tensor in group]
            plain += group
            found.append(group[0] if len(group) == 1 else group)
    return found
