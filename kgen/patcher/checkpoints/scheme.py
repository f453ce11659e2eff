"""What a `quantization_config` says of each module's weight."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..quantized.packing import GROUP_SIZES, Packing
from .keys import Keys

_KEYS = ("quantization_config", "compression_config")  # the second is the older name
_GROUPS = (-1, *filter(None, GROUP_SIZES))  # -1 is a whole row
_BLOCKS = [[2**power, columns] for power in range(9) for columns in _GROUPS[1:]]
_ANY = re.compile("")
_ANY_LINEAR = "Linear"
# Quantizers leave these alone without saying so.
_USUALLY_PLAIN = [r"(.*\.)?(gate|shared_expert_gate)$"]
_HEAD = r"(.*\.)?lm_head$"
_COMPRESSIONS = ("pack-quantized", "float-quantized", "int-quantized", "naive-quantized")


@dataclass(frozen=True)
class Form:
    """How one weight is stored."""

    layout: str  # "gptq", "gptq_v2", "awq", "pack-quantized", or "bytes" for FP8 and int8
    packing: Packing
    one_scale: bool = False  # for the whole tensor


class Scheme(NamedTuple):
    """Patterns match the start of a module's name."""

    rules: list[tuple[re.Pattern[str], Form]]  # the first that matches holds
    left_out: list[re.Pattern[str]]

    def form_of(self, *names: str) -> Form | None:
        """Of a module whose tensors show that it is quantized. It may go by several names."""
        return next((form for rule, form in self.rules if any(map(rule.match, names))), None)

    def packing_of(self, *names: str) -> Packing | None:
        """What the config alone lets one expect of a linear layer."""
        is_left_out = any(each.match(name) for each in self.left_out for name in names)
        form = None if is_left_out else self.form_of(*names)
        return form.packing if form else None


def of_config(config: Mapping[str, Any]) -> Scheme | None:
    """From a whole config.json. A plain model has none."""
    tables = [each for each in (config, config.get("text_config")) if isinstance(each, Mapping)]
    return next((parse(t[key], key) for t in tables for key in _KEYS if t.get(key)), None)


def parse(table: Any, path: str = _KEYS[0]) -> Scheme:
    keys = Keys(table, path)
    readers = {"fp8": _fp8, "compressed-tensors": _compressed_tensors, "gptq": _gptq, "awq": _awq}
    return readers[keys.choice("quant_method", list(readers))](keys)


def _fp8(keys: Keys) -> Scheme:
    keys.choice("fmt", ["e4m3"], "e4m3")
    keys.choice("expert_dtype", ["fp8"], "fp8")
    has_blocks = "weight_block_size" in keys.values
    rows, columns = _block(keys, "weight_block_size") if has_blocks else (1, 0)
    form = Form("bytes", Packing("fp8", columns, rows, fp8_activations=True), not has_blocks)
    named = keys.texts("modules_to_not_convert") + keys.texts("ignored_layers")
    return _scheme([(_ANY, form)], [*map(_part, named), *[_HEAD] * (not named)])


def _gptq(keys: Keys) -> Scheme:
    keys.choice("is_marlin_format", [False], False)
    key = "checkpoint_format" if "checkpoint_format" in keys.values else "format"
    layout = keys.choice(key, ["gptq", "gptq_v2"], "gptq")

    def form(keys: Keys) -> Form:
        group_size = max(keys.choice("group_size", _GROUPS, 128), 0)
        is_ordered = keys.flag("desc_act") and not keys.flag("static_groups") and group_size > 0
        bits, zero_points = keys.choice("bits", [4, 8]), not keys.flag("sym", True)
        return Form(layout, Packing(f"int{bits}", group_size, 1, zero_points, is_ordered))

    rules, left_out, dynamic = [], [_HEAD] * (not keys.flag("lm_head")), keys.table("dynamic")
    for name in dynamic.values:
        pattern = keys.pattern("dynamic", name.removeprefix("+:").removeprefix("-:"))
        if name.startswith("-:"):
            left_out.append(pattern.pattern)
        else:
            own = dynamic.table(name)
            rules.append((pattern, form(Keys(keys.values | own.values, own.path))))
    return _scheme([*rules, (_ANY, form(keys))], left_out)


def _awq(keys: Keys) -> Scheme:
    keys.choice("version" if "version" in keys.values else "format", ["gemm"], "gemm")
    if str(keys.values.get("backend")).lower() == "llm-awq":
        keys.refuse("backend", "kgen reads only the layout of AutoAWQ")
    keys.choice("bits", [4], 4)
    group_size = max(keys.choice("group_size", _GROUPS, 128), 0)
    form = Form("awq", Packing("int4", group_size, zero_points=keys.flag("zero_point", True)))
    return _scheme([(_ANY, form)], [_HEAD, *map(_part, keys.texts("modules_to_not_convert"))])


def _compressed_tensors(keys: Keys) -> Scheme:
    keys.table("sparsity_config").choice("format", ["dense"], "dense")
    if keys.values.get("transform_config"):
        keys.refuse("transform_config", "kgen applies no transforms")
    groups, targets = keys.table("config_groups"), dict[str, Form]()
    for group in map(groups.table, groups.values):
        if "weights" in group.values:
            layout = (group if "format" in group.values else keys).choice("format", _COMPRESSIONS)
            targets |= dict.fromkeys(group.texts("targets"), _compressed_form(group, layout))

    def pattern(key: str, target: str) -> re.Pattern[str]:
        if target.startswith("re:"):
            return keys.pattern(key, target.removeprefix("re:"))
        classes = {_ANY_LINEAR: "", "Embedding": r".*embed_tokens$"}
        return re.compile(classes.get(target, f"{re.escape(target)}$"))

    # As its makers rank them: names, then regular expressions, then classes.
    ranked = sorted(targets, key=lambda t: (t == _ANY_LINEAR, t.startswith("re:"), t))
    rules = [(pattern("config_groups", target), targets[target]) for target in ranked]
    return _scheme(rules, [pattern("ignore", target).pattern for target in keys.texts("ignore")])


def _compressed_form(group: Keys, compression: str) -> Form:
    weights, is_packed = group.table("weights"), compression == "pack-quantized"
    is_float = weights.choice("type", ["int"] if is_packed else ["int", "float"], "int") == "float"
    bits = weights.choice("num_bits", [4, 8] if is_packed else [8], 8)
    size = weights.values.get("group_size")
    implied = "tensor" if size is None else "channel" if size == -1 else "group"
    strategies = ["tensor", "channel", "group", *["block"] * is_float]
    strategy, rows, columns = weights.choice("strategy", strategies, implied), 1, 0
    if strategy == "group":
        columns = weights.choice("group_size", _GROUPS[1:])
    elif strategy == "block":
        rows, columns = _block(weights, "block_structure")
    is_symmetric = weights.choice("symmetric", [True] if is_float else [True, False], True)
    orders = [False, "weight", "static", *[True, "group", "dynamic"] * (not is_float)]
    is_ordered = weights.choice("actorder", orders, False) in orders[3:] and columns > 0
    rounds_inputs = is_float and group.table("input_activations").values.get("type") == "float"
    kind = "fp8" if is_float else f"int{bits}"
    packing = Packing(kind, columns, rows, not is_symmetric, is_ordered, rounds_inputs)
    return Form(compression if is_packed else "bytes", packing, strategy == "tensor")


def _block(keys: Keys, name: str) -> tuple[int, int]:
    if keys.values.get(name) not in _BLOCKS:
        keys.refuse(name, "needs powers of two: up to 256 rows, and 32 to 1024 columns")
    rows, columns = keys.values[name]
    return int(rows), int(columns)


def _part(name: str) -> str:
    """Whole parts of a module's name, anywhere in it."""
    return rf"(.*\.)?{re.escape(name)}(\.|$)"


def _scheme(rules: list[tuple[re.Pattern[str], Form]], left_out: list[str]) -> Scheme:
    return Scheme(rules, [re.compile(each) for each in left_out + _USUALLY_PLAIN])
