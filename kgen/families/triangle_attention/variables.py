"""The names and numbers in triangle attention's template."""

from typing import Any

from kgen.families.triangle_attention.parameters import (
    MOST_KEYS,
    NARROWEST_DOT,
    TriangleAttentionParameters,
)
from kgen.kit.pairs import packing

_ALIGN = 16
_CHUNKS = 8  # with low_memory


def variables(p: TriangleAttentionParameters, any_tanh: bool) -> dict[str, Any]:
    shared, ending = packing.variables(p), p.node == "ending"
    ragged_head = p.padded_head != p.head_dim
    bias_pair = ["l", "i"] if ending else ["j", "l"]
    layers = ("to_q", "to_k", "to_v", "to_bias", "gate")
    return {
        **shared,
        "any_tanh": any_tanh,
        "transposed": ending,
        "pair_row": "column" if ending else "row",
        "key_pair": "l, j" if ending else "i, l",
        "bias_pair": ", ".join(bias_pair[::-1] if p.transpose_bias else bias_pair),
        "mask_strides": "(1, n)" if ending else "(n, 1)",
        "align": _ALIGN,
        "most_keys": MOST_KEYS,
        "chunks": _CHUNKS,
        "padded_head": p.padded_head,
        "padded_hidden": p.padded_hidden,
        "bias_rows": NARROWEST_DOT,
        "ragged_head": ragged_head,
        "channel": "channel" if ragged_head else "row",
        "in_y": "(j < n) & (column < DIM)" if shared["ragged_norms"] else "j < n",
        "in_out": "(query < queries) & (channel < HEAD_DIM)" if ragged_head else "query < queries",
        "packed_parts": p.packed[0],
        "pack_grid": (p.padded_hidden // packing.PACK_ROWS, 1, 1),
        "pointers": {layer: packing.pointers(p, layer) for layer in layers},
    }
