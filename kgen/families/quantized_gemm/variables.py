"""The names and numbers in the quantized product's template."""

from collections.abc import Sequence
from typing import Any

from kgen.families.gemm.variables import common
from kgen.families.quantized_gemm import formats
from kgen.families.quantized_gemm.parameters import QuantizedParameters
from kgen.families.quantized_gemm.tiles import Tile, gluon_sides
from kgen.kit.formatting import tuple_of


def weight_pointers(p: QuantizedParameters) -> dict[str, list[str]]:
    """The kernels' arguments for each tensor of the weights, one for each part."""
    names = ("B", "scales", *["zeros"] * p.zero_points)
    names += ("row_scales",) * p.scheme.has_row_scales
    return {name: [f"{name.lower()}{i}_ptr" for i in range(p.most_parts)] for name in names}


def variables(p: QuantizedParameters, tiles: Sequence[Tile]) -> dict[str, Any]:
    uses = {
        "split": any(tile.split_k > 1 for tile in tiles),
        "tma": any(tile.tma for tile in tiles),
        "fp8": p.fp8_input or any(tile.fp8 for tile in tiles),
        "rounds": not p.fp8_input and any(tile.fp8 for tile in tiles),
        "fp8_output": p.fp8_output,
        "gluon": any(tile.gluon for tile in tiles),
        "persistent": False,
        "extra_n": False,
    }
    found = common(p, uses)
    found |= _weights(p) | _arguments(p, found)
    return found | _gluon(p, found)


def _gluon(p: QuantizedParameters, found: dict[str, Any]) -> dict[str, Any]:
    """With FP8 on both sides, the weights come through descriptors. Otherwise only A does."""
    groups, is_fp8 = weight_pointers(p), p.suits_fp8_cores
    descriptors = ["a_tma", *(f"b{index}_tma" for index in range(p.most_parts * is_fp8))]
    weights = [pointer for group in groups.values() for pointer in group]
    pointers = ["a_scales_ptr", *groups["scales"]] if is_fp8 else weights
    strides = [f"{name}_strides" for name in found["outputs"]]
    return {
        "gluon_fp8": is_fp8,
        "gluon_sides": gluon_sides(p),
        "gluon_descriptors": descriptors,
        "gluon_parameters": [*pointers, *found["finishing"], *strides, *descriptors, "rows"],
        "is_gated": p.gated,
    }


def _weights(p: QuantizedParameters) -> dict[str, Any]:
    in_words, bits = p.scheme.in_words, p.scheme.bits
    zero = "zeros" if p.zero_points else str(2 ** (bits - 1))
    formulas = {"fp8": "B * scales", "mxfp4": "e2m1(B) * 2^(scales - 127)"}
    formulas["nvfp4"] = "e2m1(B) * e4m3(scales) * row_scales"
    return formats.variables(p.scheme) | {
        "per_element": 32 // bits if in_words else 1,
        "b_width": f"K // {32 // bits}" if in_words else "K",
        "b_shape": f"[{p.n}, {p.width}] {'int32' if in_words else 'float8_e4m3fn'}",
        "scales_shape": list(p.scheme.scales_shape(p.n, p.k)),
        "dequantized": formulas.get(p.weights, f"(B - {zero}) * scales"),
        "line_elements": 32 if in_words else 128,
        "scale_row": "row // SCALE_ROWS" if p.scale_rows > 1 else "row",
        "has_groups": bool(p.group_size),
        "group_parameter": "",
        "group_arguments": ", group" if p.group_size else ", 0",
        "has_gemv": p.has_gemv,
        "defers_scale": p.has_gemv and p.normalizes and not p.rounds_early,
    }


def _arguments(p: QuantizedParameters, found: dict[str, Any]) -> dict[str, Any]:
    slots, outputs, groups = p.most_parts, found["outputs"], weight_pointers(p)
    weights = [pointer for group in groups.values() for pointer in group]
    inputs = ["a_ptr", *["a_scales_ptr"] * found["fp8"]]
    strides = [f"{name}_strides" for name in ("a", *outputs)]
    descriptors = ["a_tma", *(f"b{index}_tma" for index in range(slots))] * found["tma"]
    cut = [*groups, *["bias"] * p.bias]
    gemv_inputs = [*["order"] * p.act_order, *["norm_weight"] * _weights(p)["defers_scale"]]
    form = ["parts", *[f"tensors[{len(inputs) + slots}].dtype"] * p.scheme.is_integer]
    return {
        "table": "GEMM_TILES" if p.has_gemv else "TILES",
        "tile_type": "GemmTile" if p.has_gemv else "Tile",
        "results": list(p.signature.results),
        "matrices": ["A", *outputs],
        "cut": cut,
        "weight_names": list(groups),
        "repeated": [f"*({name} * {slots})[:{slots}]" for name in cut],
        "finished": [*outputs[:-1], "result.view(torch.uint8)", "out_scales"]
        if p.fp8_output
        else [*outputs[:-1], "result"],
        "inputs": ["A", *["a_scales"] * found["fp8"]],
        "first_weight": len(inputs),
        "first_finisher": len(inputs) + len(weights),
        "form": ", ".join(form) if found["split"] or len(form) == 1 else tuple_of(form),
        "parts_argument": ", parts",
        "descriptors": descriptors,
        "gemm_parameters": [
            *(*inputs, *weights, *found["finishing"], *strides, *descriptors),
            *["partials_ptr"] * found["split"],
            *found["scalars"],
        ],
        "gemv_inputs": gemv_inputs,
        "gemv_parameters": [
            *("a_ptr", *(f"{name}_ptr" for name in gemv_inputs)),
            *(*weights, *found["finishing"], *strides),
        ],
        "operands": {
            "A": ["(a_ptr, a_strides)", "a_scales_ptr" if found["fp8"] else "None"],
            "B": [tuple_of(group) for group in groups.values()],
            "descriptors": descriptors or ["None"] * 2,
        },
    }
