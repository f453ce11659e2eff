"""The names and numbers in decode attention's template."""

from typing import Any

from kgen.families.decode_attention.parameters import MOST_TOKENS, AttentionParameters
from kgen.kit.family import next_power_of_two


def variables(p: AttentionParameters) -> dict[str, Any]:
    found, tensors = p.variables, p.signature.tensors
    # The lengths of the axes that an index must stay within, and where to find each.
    entries = "page_table.shape[1]" if p.page_table else "len(kv_indices)"
    limits = {"pages": "len(k_cache)", "entries": entries}
    limits = limits if p.paged else {"capacity": "k_cache.shape[2]"}
    limits |= {"batch": "batch"} if p.drafts else {}
    bounds = limits | ({"table": "len(cos)"} if p.rotates else {})
    return found | {
        "paged": p.paged,
        "has_table": p.page_table,
        "group": p.group,
        "each": "tokens, batch" if p.drafts else "batch",
        "most_tokens": MOST_TOKENS,
        "width": p.width,
        "query_heads": "2 * HEADS" if p.interleaves_gates else "HEADS",
        "gates_parameter": ", qkv_ptr" * p.output_gate,
        "query_stride": ", 2 * HEAD_DIM" * p.interleaves_gates,
        "padded_group": max(next_power_of_two(p.group), 16),
        "tensors": list(tensors),
        "launcher_parameters": [*p.signature.arguments, "out", "lse", "contiguous=False"],
        "others": ["*strides", *bounds.values(), "float(sm_scale)", "window", "float(soft_cap)"],
        "bounds": list(bounds),
        "no_bounds": ", ".join("0" * len(bounds)),
        "unspecialized": [*bounds, "window"],
        "row_arguments": ["number", *(f"{name}_ptr" for name in p.indices), *limits, "window"],
        "slots": "PAGE_SIZE" if p.paged else "capacity",
        "norm_vectors": list(p.norm_weights),
        "warmup_dtypes": [f"torch.{tensor.dtypes[0]}" for tensor in tensors.values()],
        "precision": ', input_precision="ieee"' * (p.dtype.itemsize == 4),
        "stored_in_head": ", column < HEAD_DIM" * found["ragged"],
        "and_in_head": " & (column < HEAD_DIM)" * found["ragged"],
    }
