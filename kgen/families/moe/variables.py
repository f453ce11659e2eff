"""The names and numbers in the template of a mixture of experts."""

from typing import Any

from kgen.families.moe.parameters import PROJECTIONS, MoeParameters
from kgen.kit.dtypes import torch_name
from kgen.kit.family import next_power_of_two
from kgen.kit.formatting import suffixed, tuple_of


def variables(p: MoeParameters) -> dict[str, Any]:
    tensors = {name: [name, *(f"{name}_{each}" for each in p.factors)] for name in PROJECTIONS}
    addends = ["logits", "shared"] * p.shared_expert + ["residual"]
    pointers = {key: suffixed(n, "_ptr") for key, n in {**tensors, "addends": addends}.items()}
    is_integer = p.packing is not None and p.packing.is_integer
    return {
        "arguments": list(p.signature.arguments),
        "logits": p.experts + p.shared_expert,
        "few_tokens": p.few_tokens,
        "run": p.run,
        "padded_experts": next_power_of_two(p.experts),
        "padded_top_k": next_power_of_two(p.top_k),
        "combined_columns": min(next_power_of_two(p.hidden_size), 1024),
        "pointers": pointers,
        "weights_of": {name: tuple_of(pointers[name]) for name in PROJECTIONS},
        "tensors_of": {name: tuple_of(tensors[name]) for name in PROJECTIONS},
        "weight_forms": {name: _form(p, name) for names in tensors.values() for name in names},
        "precision": ', input_precision="ieee"' * (p.dtype.itemsize == 4),
        "factors": p.factors,
        "is_integer": is_integer,
        "bits": p.packing and p.packing.bits,
        "width": "WIDTH" if is_integer else "K",
        "zeros": "zeros" if p.zero_points else "None",
        "group_arguments": ", group, K" * bool(p.group_size),
        "scale_row": "row.to(tl.int64)" + f" // {p.scale_rows}" * (p.scale_rows > 1),
        # Integers' scales come in any of three dtypes.
        "gate_up_variant": "(stride, weights[0][1].dtype)" if is_integer else "stride",
        "down_variant": ", weights[1][1].dtype" * is_integer,
    }


def _form(p: MoeParameters, name: str) -> str:
    tensor = p.signature.tensors[name]
    return f"{list(tensor.shape(p.signature.sizes))} {' or '.join(map(torch_name, tensor.dtypes))}"
