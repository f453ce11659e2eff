"""The names and numbers in the matrix product's template."""

from collections.abc import Sequence
from typing import Any

from kgen.families.gemm.gemv import most_rows
from kgen.families.gemm.parameters import GemmParameters, Product
from kgen.families.gemm.tile import Tile
from kgen.kit.family import next_power_of_two
from kgen.kit.formatting import listing, literal, tuple_of


def variables(p: GemmParameters, tiles: Sequence[Tile]) -> dict[str, Any]:
    # A model has several files with early loads. These switches only add constexpr branches, so
    # there they go together, and the files can share one body.
    has_extra = p.early_loads and any(tile.has_extra_block for tile in tiles)
    uses = {
        "ragged_k": p.early_loads or any(p.k % tile.block_k for tile in tiles),
        "extra_m": has_extra or any(tile.has_extra_rows for tile in tiles),
        "extra_n": (has_extra and not p.gated) or any(tile.has_extra_columns for tile in tiles),
        "split": any(tile.split_k > 1 for tile in tiles),
        "tma": any(tile.tma for tile in tiles),
        "persistent": any(tile.persistent for tile in tiles),
        "cublas": any(tile.cublas for tile in tiles),
        "fp8_output": False,
    }
    found = common(p, uses) | _arguments(p, uses)
    return found | _gemv(p, found)


def common(p: Product, uses: dict[str, bool]) -> dict[str, Any]:
    """Those of the parts that do not read the weights."""
    return uses | _formula(p) | _sums(p) | _jobs(uses) | _prologue(p) | _finishers(p, uses)


def _formula(p: Product) -> dict[str, Any]:
    product = "A @ B.T" + " + bias" * p.bias
    if p.alpha != 1:
        product = f"{literal(p.alpha)} * ({product})"
    formula = [f"out = {product}" + " + residual" * p.adds]
    if p.gated:
        formula = [f"gate, up = ({product}).chunk(2, dim=-1)", f"out = {p.activation}(gate) * up"]
    elif p.activation:
        formula = [f"out = {p.activation}({product})"]
    if p.normalizes:
        normalized = "A * rsqrt(mean(A^2) + eps)"
        normalized = f"round({normalized})" if p.rounds_early else normalized
        weight = "(1 + norm_weight)" if p.weight_offset else "norm_weight"
        formula.insert(0, f"A = {normalized} * {weight}")
    return {
        "title": f"A linear layer from {p.k} to {p.n} features"
        + f", gated to {p.columns}" * p.gated,
        "formula": formula,
        "activation": p.activation,
        "gated": p.gated,
        "adds": p.adds,
        "width": p.columns,
        "precision": ', input_precision="ieee"' * (p.dtype.itemsize == 4),
        "line_elements": 128 // p.dtype.itemsize,
        "products": p.products,
    }


def _sums(p: Product) -> dict[str, Any]:
    """A gated tile has two sums for each column, whose weights lie side by side."""
    accs = ["acc", "up_acc"][: p.products]
    return {
        "accs": ", ".join(accs),
        "sums": tuple_of(accs),
        "extra_sums": tuple_of([f"extra_{acc}" for acc in accs]),
        "sums_unpacked": _unpacking(accs, "sums"),
        "columns": "COLUMNS" if p.gated else "N",
        "widths": "(COLUMNS,)" if p.gated else "PARTS",
        "usual_parts": (p.columns, p.columns) if p.gated else (),
        "partials_per_job": "2 * " * p.gated,
    }


def _jobs(uses: dict[str, bool]) -> dict[str, Any]:
    """A job is a tile, or one of the parts of K that a tile is split into."""
    split = uses["split"]
    return {
        "jobs": "tiles * splits" if split else "tiles",
        "tile_of_job": "first_tile + job % tiles" if split else "job",
        "first_jobs_tile": "tile" if split else "first_job",
        "flattens": "PERSISTENT" + " and not SPLIT" * split,
        "launches_late": "PDL and not EARLY_LAUNCH" + " and not PERSISTENT" * uses["persistent"],
    }


def _prologue(p: Product) -> dict[str, Any]:
    return {
        "normalizes": p.normalizes,
        "rounds_early": p.rounds_early,
        "norm_lines": next_power_of_two(-(-p.k * p.dtype.itemsize // 64)),
        "norm_block": min(next_power_of_two(p.k), 8192),
    }


def _gemv(p: GemmParameters, found: dict[str, Any]) -> dict[str, Any]:
    defers = p.early_loads and p.normalizes and not p.rounds_early
    strides = [f"{name.lower()}_strides" for name in found["matrices"]]
    return {
        "table": "GEMM_TILES" if p.early_loads else "TILES",
        "tile_type": "GemmTile" if p.early_loads else "Tile",
        "most_rows": most_rows(p),
        "defers_scale": defers,
        "scaled": " * scale" * defers,
        "weight_blocks": "b, up" if p.gated else "b",
        "no_descriptors": ", ".join(["None"] * p.most_parts),
        "gemv_parameters": [*found["pointers"], *["norm_weight_ptr"] * defers, *strides, "rows"],
        "gemv_tensors": "(*tensors, norm_weight)" if defers else "tensors",
    }


def _finishers(p: Product, uses: dict[str, bool]) -> dict[str, Any]:
    """The arguments that follow the operands'."""
    outputs = [*["residual"] * p.adds, "out"]
    biases = [f"bias{index}_ptr" for index in range(p.most_parts * p.bias)]
    finishing = [*biases, *(f"{name}_ptr" for name in outputs)]
    strides = [f"{name}_strides" for name in outputs]
    scalars = ["first_row", "end_row", "tiles", *["first_tile", "splits"] * uses["split"]]
    tensors = {"biases": biases} if p.bias else {}
    tensors |= {name: [f"{name}_ptr", f"{name}_strides"] for name in outputs}
    if uses["fp8_output"]:
        finishing.append("out_scales_ptr")
        tensors["out_scales"] = ["out_scales_ptr", "None"]
    values = list(map(tuple_of, tensors.values()))
    return {
        "slots": p.most_parts,
        "parts_in_words": {3: "three", 4: "four"}[p.parts],
        "outputs": outputs,
        "arguments": list(p.signature.arguments),
        "others": [
            "*strides",
            *["*descriptors"] * uses["tma"],
            *["partials"] * uses["split"],
            "*scalars",
        ],
        "scalars": scalars,
        "finishing": finishing,
        "reduce_parameters": [*["partials_ptr"] * uses["split"], *finishing, *strides, *scalars],
        "epilogue_tensors": listing("epilogue = (", values, ",)" if len(values) == 1 else ")", 4),
        "epilogue_unpacked": _unpacking(list(tensors), "epilogue"),
    }


def _unpacking(names: list[str], value: str) -> str:
    return f"{', '.join(names) if len(names) > 1 else tuple_of(names)} = {value}"


def _arguments(p: GemmParameters, uses: dict[str, bool]) -> dict[str, Any]:
    slots, outputs, finishing, scalars = (
        _finishers(p, uses)[name] for name in ("slots", "outputs", "finishing", "scalars")
    )
    weights = [f"b{index}_ptr" for index in range(slots)]
    strides = [f"{name}_strides" for name in ("a", "b", *outputs)]

    extras = slots if uses["extra_n"] else int(uses["extra_m"])
    counts = {"b": 1 if p.gated else slots, "extra": extras}
    groups = [[f"{name}{i}_tma" for i in range(n)] for name, n in counts.items()]
    descriptors = ["a_tma", *groups[0], *groups[1]] if uses["tma"] else []
    if not uses["tma"]:
        groups = [["None"] * len(group) for group in groups]

    partials = ["partials_ptr"] * uses["split"]
    repeated = [f"*({name} * {slots})[:{slots}]" for name in ("B", *["bias"] * p.bias)]
    return {
        "form": "parts",
        "cublas_operands": "A, B, bias" if p.bias else "A, B",
        "torch_flag": f"allow_{p.dtype.short}_reduced_precision_reduction",
        "first_finisher": 1 + slots,
        "b_descriptors": counts["b"],
        "parts_parameter": ", parts: tuple" * (not p.gated),
        "parts_argument": ", parts" * (not p.gated),
        "matrices": ["A", "B", *outputs],
        "launched": ["A", *repeated, *outputs[:-1], "result"],
        "pointers": ["a_ptr", *weights, *finishing],
        "descriptors": descriptors,
        "extra_descriptors": "extra_descriptors" if extras else "_",
        "gemm_parameters": [
            "a_ptr",
            *weights,
            *finishing,
            *strides,
            *descriptors,
            *partials,
            *scalars,
        ],
        "operands": {
            "A": ["a_ptr", "a_strides"],
            "B": [tuple_of(weights), "b_strides"],
            "descriptors": ["a_tma" if uses["tma"] else "None", *map(tuple_of, groups)],
        },
    }
