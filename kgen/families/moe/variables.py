"""The names and numbers in the template of a mixture of experts."""

from typing import Any

from kgen.families.moe.parameters import PROJECTIONS, MoeParameters
from kgen.families.quantized_gemm import formats
from kgen.kit.dtypes import torch_name
from kgen.kit.family import next_power_of_two
from kgen.kit.formatting import suffixed, tuple_of

_MOST_UNPACKED_EXPERTS = 128  # with more, routing four tokens at once spreads each over warps
_FORMULAS = {
    "silu": "silu(gate) * up",
    "gelu_tanh": "gelu_tanh(gate) * up",
    "relu2": "relu(up)^2",
    "clamped_swiglu": "gate * sigmoid(1.702 * gate) * (up + 1)",
}


def variables(p: MoeParameters) -> dict[str, Any]:
    beside = [*p.factors, *["bias"] * p.bias]
    tensors = {name: [name, *(f"{name}_{each}" for each in beside)] for name in PROJECTIONS}
    addends = ["logits", "shared"] * p.shared_expert + ["residual"]
    pointers = {key: suffixed(n, "_ptr") for key, n in {**tensors, "addends": addends}.items()}
    is_integer = p.scheme is not None and p.scheme.is_integer
    has_groups = p.scheme is not None and bool(p.group_size or p.down_group_size)
    groups_differ = p.group_size != p.down_group_size
    forms = [name for name in p.signature.arguments if name.startswith((*PROJECTIONS, "order"))]
    return formats.variables(p.scheme) | {
        "is_routed": p.is_routed,
        "is_gated": p.is_gated,
        "is_transposed": p.layout == "transposed",
        "formula": _FORMULAS[p.activation],
        # How far apart two gates lie, and a gate and its up.
        "gate_step": "" if p.layout == "halves" else "2 * ",
        "up_offset": "INTERMEDIATE" if p.layout == "halves" else "1",
        "expert_of_pair": "_expert(experts_ptr, pair)"
        if p.is_routed
        else "tl.load(experts_ptr + pair)",
        "arguments": list(p.signature.arguments),
        "logits": p.experts + p.shared_expert,
        "gemv_tokens": p.gemv_tokens,
        "vector": p.vector,
        "padded_experts": next_power_of_two(p.experts),
        # Only beside a logit of 16 bits does an expert's number fit into a key.
        "packs_keys": p.experts > _MOST_UNPACKED_EXPERTS and p.dtype.itemsize == 2,
        "padded_top_k": next_power_of_two(p.top_k),
        "combined_columns": min(next_power_of_two(p.hidden_size), 1024),
        "pointers": pointers,
        "weights_of": {name: tuple_of(pointers[name]) for name in PROJECTIONS},
        "tensors_of": {name: tuple_of(tensors[name]) for name in PROJECTIONS},
        "weight_forms": {name: _form(p, name) for name in forms},
        "precision": ', input_precision="ieee"' * (p.dtype.itemsize == 4),
        "has_groups": has_groups,
        "groups": _groups(p) if has_groups else {},
        # Where the projections' groups differ, the loaders take theirs as an argument.
        "group_parameter": ", GROUP: tl.constexpr" * groups_differ,
        "gluon_group": _gluon_group(p, has_groups),
        "group_passed": ", GROUP" * groups_differ,
        "group_of": {name: f", {name.upper()}_GROUP" * groups_differ for name in PROJECTIONS},
        "group_arguments": ", group, K" * has_groups + ", GROUP" * groups_differ,
        "padded_hidden": next_power_of_two(p.hidden_size),
        "reordered_columns": min(next_power_of_two(p.hidden_size), 4096),
        "x_layout": "ORDERS: tl.constexpr" if p.act_order else "x_stride",
        "scale_row": "row.to(tl.int64)" + f" // {p.scale_rows}" * (p.scale_rows > 1),
        # Integers' scales come in any of three dtypes.
        "gate_up_variant": ", weights[0][1].dtype" * is_integer,
        "down_variant": ", weights[1][1].dtype" * is_integer,
    }


def _groups(p: MoeParameters) -> dict[str, int]:
    """By their constants' names. Beside real groups, a whole row counts as one large group."""
    if p.group_size == p.down_group_size:
        return {"GROUP": p.group_size}
    return {
        "GATE_UP_GROUP": p.group_size or max(next_power_of_two(p.hidden_size), 32),
        "DOWN_GROUP": p.down_group_size or max(next_power_of_two(p.intermediate_size), 32),
    }


def _gluon_group(p: MoeParameters, has_groups: bool) -> str:
    """The columns that share a scale in either projection. Without groups, that is all of them."""
    if not has_groups:
        return str(next_power_of_two(max(p.hidden_size, p.intermediate_size, 128)))
    return "GROUP" if p.group_size == p.down_group_size else "GATE_UP_GROUP if GATE else DOWN_GROUP"


def _form(p: MoeParameters, name: str) -> str:
    tensor = p.signature.tensors[name]
    shapes = (list(tensor.shape(p.signature.sizes, index)) for index in range(len(tensor.shapes)))
    return f"{' or '.join(map(str, shapes))} {' or '.join(map(torch_name, tensor.dtypes))}"
