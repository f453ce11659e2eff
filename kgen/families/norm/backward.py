"""The backward pass of a norm: its stage, and the names and numbers in its template."""

from typing import Any

from kgen.families.norm.backward_tiles import BackwardStage
from kgen.families.norm.parameters import NormParameters
from kgen.kit.family import next_power_of_two

_WIDEST_BLOCK = 8192  # half the forward pass's: a row, its gradient and two vectors share registers


def stage(p: NormParameters, name: str = "backward") -> BackwardStage:
    rows = len(p.saved_rows) + p.returns_sum
    return BackwardStage(name, _block(p), p.out_dtype.itemsize + rows * p.dtype.itemsize)


def variables(
    p: NormParameters,
    width: str = "HIDDEN",
    function: str = "_normalize_backward",
    table: str = "BACKWARD_TILES",
    always_masks: bool = False,
) -> dict[str, Any]:
    """Another family names its own constant for the width, its launcher, and its tiles."""
    wide, ragged = p.hidden_size > _WIDEST_BLOCK, always_masks or p.hidden_size % _block(p) != 0
    sources = ["x", "residual"][: len(p.saved_rows)]
    totals = ["grad_total"] * p.returns_sum
    read = ["grad_out", *sources, "weight", *totals]
    gradients = [f"grad_{name}" for name in ("x", *p.vectors)]
    return {
        "width": width,
        "function": function,
        "table": table,
        "block": _block(p),
        "wide": wide,
        "centred": p.centred,
        "offset": p.offset,
        "rounds_early": p.rounds_early,
        "sums_again": len(sources) > 1,
        "statistics": 4 if p.centred else 2,
        "vectors": p.vectors,
        "sources": ", ".join(f"{name}_ptr" for name in sources),
        "parameters": ["grad_out", *totals, *sources, "weight", *gradients],
        "contiguous": [name + ".contiguous()" * (name in sources) for name in read],
        "measured": len(read) - len(totals),
        "read": [*read, *["statistics"] * wide],
        "written": ["grad_x", *(f"{name}_sums" for name in p.vectors)],
        "inside": f"(row < rows) & (column < {width})" if ragged else "row < rows",
        "in_row": f", column < {width}, other=0.0" * ragged,
        "column_mask": f", column < {width}" * ragged,
    }


def _block(p: NormParameters) -> int:
    is_wide = p.hidden_size > _WIDEST_BLOCK
    return _WIDEST_BLOCK // 2 if is_wide else next_power_of_two(p.hidden_size)
