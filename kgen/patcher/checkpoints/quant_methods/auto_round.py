"""auto-round's own label, for integers in the layout of GPTQ or of AWQ."""

import re

from ...quantized.packing import Packing
from ..keys import Keys
from ..scheme import ANY, HEAD, Form, Scheme
from . import common

_LAYOUTS = {
    "auto": "gptq",
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptq": "gptq",
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round:auto_awq": "awq",
    "auto_round:awq": "awq",
}


def read(keys: Keys) -> Scheme:
    # Early versions name the layout in backend.
    key = "packing_format" if "packing_format" in keys.values else "backend"
    layout, extra = _LAYOUTS[keys.choice(key, list(_LAYOUTS), "auto")], keys.table("extra_config")
    rules: list[tuple[re.Pattern[str], Form | None]] = []
    for name in sorted(extra.values, key=_is_expression):  # names outrank expressions
        own = extra.table(name).with_defaults(keys)
        text = f".*(?:{name})" if _is_expression(name) else rf"(.*\.)?{re.escape(name)}(\.|$)"
        is_plain = own.choice("bits", [4, 8, 16, 32]) >= 16
        rules.append((keys.pattern("extra_config", text), None if is_plain else _form(own, layout)))
        if not is_plain:
            own.require_all_read(common.IDLE)
    named = [pattern.pattern for pattern, _ in rules]
    has_head = any(pattern.match("lm_head") for pattern, _ in rules)
    left_out = common.parts(keys, "modules_to_not_convert") + [HEAD] * (not has_head)
    required = [common.any_of(blocks + named)] if (blocks := common.blocks(keys)) else []
    rules.append((ANY, _form(keys, layout)))
    keys.require_all_read(common.IDLE)
    return Scheme(rules, left_out, required)


def _is_expression(name: str) -> bool:
    return not re.fullmatch(r"[\w.]+", name)


def _form(keys: Keys, layout: str) -> Form:
    keys.choice("data_type", ["int", "int_sym", "int_asym"], "int")
    bits = keys.choice("bits", [4] if layout == "awq" else [4, 8])
    has_zeros = not keys.flag("sym", True)
    return Form(layout, Packing(f"int{bits}", common.group_size(keys), zero_points=has_zeros))
