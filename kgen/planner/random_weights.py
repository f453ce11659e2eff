"""Random packed weights in the place of a model's own, to plan or time it without a checkpoint."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from kgen.kit.errors import KgenError
from kgen.patcher.hf.checkpoints.quant_config import EXPANDED
from kgen.patcher.quantized.experts import OrderedGateUp, PackedExperts
from kgen.patcher.quantized.modules import PackedLinear, PackedWeight
from kgen.patcher.quantized.scheme import Scheme, stacked_schemes

SchemeOf = Callable[[str], Scheme | None]  # from a module's path


def materialize(model: Any, scheme_of: SchemeOf, device: torch.device) -> None:
    """Give a model of transformers that is on "meta" random weights, none of them ever unpacked."""
    pack(model, scheme_of, device)
    for module in model.modules():
        if not isinstance(module, PackedWeight):
            module.to_empty(device=device, recurse=False)
        elif isinstance(module, PackedLinear) and module.bias is not None:
            module.bias = nn.Parameter(torch.zeros_like(module.bias, device=device))
        if isinstance(module, PackedExperts):
            for bias in module.parameters(recurse=False):
                bias.data.zero_()
    model.init_weights()


def pack(model: nn.Module, scheme_of: SchemeOf, device: torch.device) -> None:
    """The modules that `load` would pack."""
    pack_linears(model, scheme_of, device)
    pack_experts(model, scheme_of, device)


def pack_linears(model: nn.Module, scheme_of: SchemeOf, device: torch.device) -> None:
    for name, linear in list(model.named_modules()):
        is_expanded = name.endswith(EXPANDED)
        if type(linear) is nn.Linear and not is_expanded and (scheme := scheme_of(name)):
            if scheme.in_words and linear.in_features * scheme.bits % 128:
                k = linear.in_features
                raise KgenError(f"{name}: its {k} columns cannot be packed as {scheme.weights}")
            weight = _tensors(linear.weight, scheme, device)
            packed = PackedLinear(scheme, *weight, linear.weight.dtype, bias=linear.bias)
            model.set_submodule(name, packed)


def pack_experts(model: nn.Module, scheme_of: SchemeOf, device: torch.device) -> None:
    for name, experts in list(model.named_modules()):
        if not (name.endswith(".experts") and hasattr(experts, "down_proj")):
            continue
        count, dtype = len(experts.down_proj), experts.down_proj.dtype
        if (schemes := _schemes(name, count, experts.has_gate, scheme_of)) is None:
            continue
        stacks = (experts.gate_up_proj if experts.has_gate else experts.up_proj, experts.down_proj)
        upper, lower = (each.mT if experts.is_transposed else each for each in stacks)
        packed, scales, zeros, order, row_scales = _tensors(upper, schemes[0], device)
        kind = PackedWeight if order is None else OrderedGateUp
        order = None if order is None else order.repeat(count, 1, 1)
        gate_up = kind(schemes[0], packed, scales, zeros, order, row_scales, dtype)
        packed, scales, zeros, order, row_scales = _tensors(lower, schemes[1], device)
        down = PackedWeight(schemes[1], packed, scales, zeros, order, row_scales, dtype)
        model.set_submodule(name, PackedExperts(experts, gate_up, down))


def _schemes(
    path: str, count: int, has_gate: bool, scheme_of: SchemeOf
) -> tuple[Scheme, Scheme] | None:
    """Those that `load` gives a layer's gate_up and down, unless they are plain."""
    projections = ("gate_proj", "up_proj", "down_proj")[not has_gate :]
    paths = (f"{path}.{expert}.{name}" for expert in range(count) for name in projections)
    try:
        return stacked_schemes({each: scheme_of(each) for each in paths}, len(projections))
    except ValueError as error:
        raise KgenError(str(error)) from None


def _tensors(like: torch.Tensor, scheme: Scheme, device: torch.device) -> Any:
    """A product is about as large as its input. Weights of one width share their order."""
    *stack, n, k = like.shape
    scales = (torch.rand(*stack, *scheme.scales_shape(n, k), device=device) + 0.5) * k**-0.5
    if not scheme.in_words:
        values = torch.randn(like.shape, device=device).to(torch.float8_e4m3fn)
        return values, scales, None, None, None
    middle, width = 2 ** (scheme.bits - 1), k * scheme.bits // 32
    words = torch.randint(-(2**31), 2**31, (*stack, n, width), dtype=torch.int32, device=device)
    if scheme.has_row_scales:
        octets = (scales * k**0.5).to(torch.float8_e4m3fn).view(torch.uint8)
        return words, octets, None, None, scales[..., :1] / 3
    if scheme.is_fp4:
        return words, ((scales / 3).log2().round() + 127).to(torch.uint8), None, None, None
    zeros = torch.randint_like(scales, middle - 2, middle + 2, dtype=like.dtype)
    order = torch.randperm(k, generator=torch.Generator().manual_seed(0)).to(device, torch.int32)
    return (
        words,
        (scales / middle).to(like.dtype),
        zeros if scheme.zero_points else None,
        order if scheme.act_order else None,
        None,
    )
