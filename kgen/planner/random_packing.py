"""Random packed weights in the place of a model's own, to plan or time it without a checkpoint."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from kgen.kit.errors import KgenError
from kgen.patcher.quantized.experts import OrderedGateUp, PackedExperts
from kgen.patcher.quantized.modules import PackedLinear, PackedWeight
from kgen.patcher.quantized.packing import Packing, stacked_packings

PackingOf = Callable[[str], Packing | None]  # from a module's path


def materialize(model: Any, packing_of: PackingOf, device: torch.device) -> None:
    """Give a model of transformers that is on "meta" random weights, none of them ever unpacked."""
    pack(model, packing_of, device)
    for module in model.modules():
        if not isinstance(module, PackedWeight):
            module.to_empty(device=device, recurse=False)
        elif isinstance(module, PackedLinear) and module.bias is not None:
            module.bias = nn.Parameter(torch.zeros_like(module.bias, device=device))
    model.init_weights()


def pack(model: nn.Module, packing_of: PackingOf, device: torch.device) -> None:
    """The modules that `load` would pack."""
    pack_linears(model, packing_of, device)
    pack_experts(model, packing_of, device)


def pack_linears(model: nn.Module, packing_of: PackingOf, device: torch.device) -> None:
    for name, linear in list(model.named_modules()):
        is_expanded = name.endswith(".shared_expert_gate")
        if type(linear) is nn.Linear and not is_expanded and (packing := packing_of(name)):
            if packing.is_integer and linear.in_features * packing.bits % 128:
                k = linear.in_features
                raise KgenError(f"{name}: its {k} columns cannot be packed as {packing.weights}")
            weight = _tensors(linear.weight, packing, device)
            packed = PackedLinear(packing, *weight, linear.weight.dtype, bias=linear.bias)
            model.set_submodule(name, packed)


def pack_experts(model: nn.Module, packing_of: PackingOf, device: torch.device) -> None:
    for name, experts in list(model.named_modules()):
        if not (name.endswith(".experts") and hasattr(experts, "act_fn")):
            continue
        count, dtype = len(experts.down_proj), experts.down_proj.dtype
        if (packings := _packings(name, count, packing_of)) is None:
            continue
        packed, scales, zeros, order = _tensors(experts.gate_up_proj, packings[0], device)
        kind = PackedWeight if order is None else OrderedGateUp
        order = None if order is None else order.repeat(count, 1, 1)
        gate_up = kind(packings[0], packed, scales, zeros, order, dtype)
        down = PackedWeight(packings[1], *_tensors(experts.down_proj, packings[1], device), dtype)
        model.set_submodule(name, PackedExperts(experts, gate_up, down))


def _packings(path: str, count: int, packing_of: PackingOf) -> tuple[Packing, Packing] | None:
    """Those that `load` gives a layer's gate_up and down, unless they are plain."""
    projections = ("gate_proj", "up_proj", "down_proj")
    paths = (f"{path}.{expert}.{name}" for expert in range(count) for name in projections)
    try:
        return stacked_packings({each: packing_of(each) for each in paths})
    except ValueError as error:
        raise KgenError(str(error)) from None


def _tensors(
    like: torch.Tensor, packing: Packing, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None, torch.Tensor | None]:
    """A product is about as large as its input. Weights of one width share their order."""
    *stack, n, k = like.shape
    scales = (torch.rand(*stack, *packing.scales_shape(n, k), device=device) + 0.5) * k**-0.5
    if not packing.is_integer:
        return torch.randn(like.shape, device=device).to(torch.float8_e4m3fn), scales, None, None
    middle, width = 2 ** (packing.bits - 1), k * packing.bits // 32
    words = torch.randint(-(2**31), 2**31, (*stack, n, width), dtype=torch.int32, device=device)
    zeros = torch.randint_like(scales, middle - 2, middle + 2, dtype=like.dtype)
    order = torch.randperm(k, generator=torch.Generator().manual_seed(0)).to(device, torch.int32)
    return (
        words,
        (scales / middle).to(like.dtype),
        zeros if packing.zero_points else None,
        order if packing.act_order else None,
    )
