"""The names and numbers in TriMul's template."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from kgen.families.trimul.layout import Layout
from kgen.families.trimul.parameters import TriMulParameters
from kgen.kit.dtypes import DType
from kgen.kit.family import next_power_of_two
from kgen.kit.pairs import packing

_ALIGN = 16


def variables(p: TriMulParameters, stages: Mapping[str, Sequence[Any]]) -> dict[str, Any]:
    layout, tiles = Layout(p), [tile for stage in stages.values() for tile in stage]
    switches = {
        "incoming": p.direction == "incoming",
        "gates_hidden": p.gates_hidden,
        "is_competition_form": p.is_competition_form,
        "resident": layout.resident,
        "scaled": layout.scaled,
        "transposed": p.direction == "incoming",  # which makes the sum an outgoing one
        "vectors": layout.scaled or p.gates_hidden,
        "any_tanh": any(getattr(tile, "tanh", False) for tile in tiles),
        "any_prefetch": any(getattr(tile, "prefetch", False) for tile in tiles),
        "neighbours": True,
        "gluon_front": any(tile.gluon for tile in stages["front"]),
        "gluon_back": any(tile.gluon for tile in stages["back"]),
        "front_groups": 3 if p.dtype.itemsize == 2 else 2,  # as many as have room for their x
    }
    own = switches | _words(p) | _padding(layout) | _packing(layout) | _intermediates(layout)
    return packing.variables(p) | own


def _words(p: TriMulParameters) -> dict[str, Any]:
    incoming, exact = p.direction == "incoming", p.compute_dtype == DType.FLOAT32
    return {
        "term": "a[k, i] * b[k, j]" if incoming else "a[i, k] * b[j, k]",
        "pair_row": "column" if incoming else "row",
        "pair_row_axis": -2 if incoming else -3,
        "mask_range": " with values from -1 to 1" * Layout(p).scaled,
        "multiplier": "`product_kernel`" if exact else "torch.bmm",
    }


def _padding(layout: Layout) -> dict[str, Any]:
    p, dim_block = layout.parameters, next_power_of_two(layout.padded_dim)
    ragged_dim, ragged_hidden = layout.padded_dim != p.dim, layout.padded_hidden != p.hidden_dim
    # Whether `_normalize` must skip padding. Only the resident design gives it x.
    ragged_norms = ragged_hidden or (layout.resident and ragged_dim)

    def inside(pairs: str, width: int) -> str:
        return f"({pairs}) & (column < DIM)" if width != p.dim else pairs

    return {
        "padded_dim": layout.padded_dim,
        "padded_hidden": layout.padded_hidden,
        "dim_block": dim_block,
        "chunk": min(256 // p.dtype.itemsize, dim_block),
        "ragged_hidden": ragged_hidden,
        "ragged_norms": ragged_norms,
        "in_x": inside("j < n", dim_block),
        "in_y": inside("j[:, None] < n", layout.out_rows),
        "in_y_block": inside("j < n", layout.out_rows),
        "x_cache_lines": max(layout.padded_dim * p.dtype.itemsize // 128, 1),
        "in_z": ", column < PADDED_DIM" * (dim_block != layout.padded_dim),
        "align": _ALIGN,
        "offset": layout.offset,
    }


def _packing(layout: Layout) -> dict[str, Any]:
    p = layout.parameters
    most_rows = max(layout.padded_hidden, layout.gate_rows, layout.out_rows)
    a, b = ("right", "left") if p.direction == "incoming" else ("left", "right")

    pointers = partial(packing.pointers, p)
    return {
        "gate_rows": layout.gate_rows,
        "out_rows": layout.out_rows,
        "packed_parts": layout.packed[0],
        "pack_grid": (most_rows // packing.PACK_ROWS, 3, 1),
        "projections": {
            "a": pointers(f"{a}_proj"),
            "a_gate": pointers(f"{a}_gate"),
            "b": pointers(f"{b}_proj"),
            "b_gate": pointers(f"{b}_gate"),
        },
        "layers": [f"{b}_proj", f"{b}_gate", f"{a}_proj", f"{a}_gate", "out_gate"],
        "store_for_z": "_store_shuffled" if layout.resident else "_store_rows",
        "out_gate": pointers("out_gate"),
        "to_out": pointers("to_out"),
        "gate_width": "HIDDEN" if p.gates_hidden else "DIM",
    }


def _intermediates(layout: Layout) -> dict[str, Any]:
    """The resident back computes the gate again from x. The streamed front stores it."""
    p, resident = layout.parameters, layout.resident
    stored = not resident and p.gates_hidden
    needs = [
        *["logit"] * p.gates_hidden,
        *["channel"] * (layout.scaled or p.gates_hidden or _padding(layout)["ragged_norms"]),
        *["packed_ptr"] * (layout.scaled or p.gates_hidden),
        *["n"] * layout.scaled,
        *["TANH"] * p.gates_hidden,
    ]
    return {
        "gate_is_stored": stored,
        "gate_argument": "" if resident else ", gate" if stored else ", y",
        "unused_gate": ", b" * (not resident),
        "y_rows_parameter": ", y_rows: int = 0" * (not resident),
        "y_rows_argument": ", y_rows" * (not resident),
        "whole_y_rows": ", whole.n" * (not resident),
        "gate_parameter": ", gate" * (not resident),
        "back_input": "x, " + "gate, " * stored,
        "fewest_chunks": 5 if resident else 8,
        "all_rows": 4 * layout.padded_hidden + p.gate_dim,
        "to_out_arguments": ", ".join(["t", *needs]),
        "to_out_parameters": ", ".join(["t", *needs]).replace("TANH", "TANH: tl.constexpr"),
        "eviction": ', eviction_policy="evict_first"' * (not resident),
    }
