"""The names and numbers in the norms' template."""

import json
from collections.abc import Sequence
from typing import Any

from kgen.families.norm.parameters import NormParameters
from kgen.families.norm.tiles import WIDEST_IN_REGISTERS, chunks
from kgen.kit.family import next_power_of_two
from kgen.kit.formatting import listing


def variables(p: NormParameters, tiles: Sequence[Any]) -> dict[str, Any]:
    found = _formula(p) | _tensors(p) | _blocks(p, tiles)
    pointers = [f"{name}_ptr" for name in found["tensors"]]
    several_rows, options = found["several_rows"], []
    if several_rows:
        options.append('do_not_specialize=["rows"]')
    if found["odd_rows"]:
        options.append(f"do_not_specialize_on_alignment={json.dumps(pointers)}")
    found["decorator"] = listing("@triton.jit(", options) if options else "@triton.jit"
    found["kernel_parameters"] = [
        *pointers,
        *["rows: tl.int64"] * several_rows,
        *(f"{name}_layout" for name in found["strided"]),
        *["BLOCK_ROWS: tl.constexpr"] * several_rows,
        *["BLOCK_HIDDEN: tl.constexpr"] * found["looped"],
        *["PDL: tl.constexpr"] * any(tile.pdl for tile in tiles),
    ]
    return found


def _formula(p: NormParameters) -> dict[str, Any]:
    def rounded(value: str) -> str:
        return f"round({value})" if p.rounds_early else value

    normalized = rounded("x * rsqrt(mean(x^2) + eps)")
    if p.centred:
        normalized = "(x - mean(x)) * rsqrt(variance(x) + eps)"
    out = f"out = {normalized} * {'(1 + weight)' if p.offset else 'weight'}{' + bias' * p.has_bias}"
    out += " + residual" * p.adds
    before = [f"x = {rounded('hidden_states + residual')}"] * p.fused
    return {
        "title": "LayerNorm" if p.centred else "Residual add and " * p.fused + "RMSNorm",
        "formula": [*before, out, *["out *= scale"] * p.scales],
        "scales": p.scales,
        "fused": p.fused,
        "adds": p.adds,
        "centred": p.centred,
        "has_bias": p.has_bias,
        "rounds_early": p.rounds_early,
        "weight_offset": p.offset,
    }


def _tensors(p: NormParameters) -> dict[str, Any]:
    inputs = ["x", *["residual"] * (p.fused or p.adds)]
    outputs = [] if p.in_place else ["out", *["total"] * p.returns_sum]
    # Those that a caller lays out, each with the name to refuse it by if it is written.
    names = {"x": "hidden_states", "residual": "residual"} if p.in_place else {"out": "out"}
    strided = {n: f', written="{names[n]}"' if n in names else "" for n in inputs + outputs[:1]}
    return {
        "row_inputs": p.row_inputs,
        "vectors": p.vectors,
        "tensors": inputs + p.vectors + ["scale"] * p.scales + outputs,
        "strided": strided,
        "row_tensors": {
            name: f"{name}_ptr, {f'{name}_layout' if name in strided else None}"
            for name in inputs + outputs
        },
        "sources": "x_rows" + ", residual_rows" * p.fused,
        "out_rows": "x_rows" if p.in_place else "out_rows",
        "total_rows": "residual_rows" if p.in_place else "total_rows" * p.returns_sum,
    }


def _blocks(p: NormParameters, tiles: Sequence[Any]) -> dict[str, Any]:
    width, count = p.hidden_size, chunks(p.hidden_size)
    looped, padded = width > WIDEST_IN_REGISTERS, next_power_of_two(width // count)
    ragged = any(width % (tile.block_hidden if looped else padded) for tile in tiles)
    several_rows = not looped and any(tile.block_rows > 1 for tile in tiles)
    body = "looped" if looped else "chunked" if count > 1 else "whole"
    blocks = {"looped": "BLOCK_HIDDEN", "chunked": "CHUNK", "whole": "PADDED_" * ragged + "HIDDEN"}
    bounds = [*["row < rows"] * several_rows, *["column < HIDDEN"] * ragged]
    line_elements = 64 // p.weight_dtype.itemsize
    return {
        "body": body,
        "block": blocks[body],
        "looped": looped,
        "chunks": count,
        "padded_size": padded,
        "ragged": ragged,
        "several_rows": several_rows,
        "odd_rows": width * p.dtype.itemsize % 16 != 0,
        "inside": " & ".join(f"({bound})" if len(bounds) > 1 else bound for bound in bounds),
        "mask": ", mask" * bool(bounds),
        "zeroed": ", mask, other=0.0" * bool(bounds),
        "vector_mask": ", mask" * ragged,
        "along_row": ", axis=1, keep_dims=True" * several_rows,
        "line_elements": line_elements,
        "prefetch_lines": next_power_of_two(-(-width // line_elements)),
    }
