"""auto-round's own label, for integers in the layout of GPTQ or of AWQ."""

import re

from ....quantized.scheme import Scheme
from ..keys import Keys
from ..quant_config import ANY, HEAD, Form, QuantConfig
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
_WHOLE_NAME = re.compile(r"(language_)?model\.[\w.]+\.\d+\.[\w.]+")  # of a module in a layer


def read(keys: Keys) -> QuantConfig:
    # Early versions name the layout in backend.
    key = "packing_format" if "packing_format" in keys.values else "backend"
    layout, extra = _LAYOUTS[keys.choice(key, list(_LAYOUTS), "auto")], keys.table("extra_config")
    rules: list[tuple[re.Pattern[str], Form | None]] = []
    named: dict[str, Form | None] = {}
    for name in extra.values:
        own, form = extra.table(name).with_defaults(keys), None
        if own.choice("bits", [4, 8, 16, 32]) < 16:
            form = _form(own, layout)
            own.require_all_read(common.IDLE)
        if _WHOLE_NAME.fullmatch(name):
            named[name] = form
        else:  # it is searched for, as an expression
            rules.append((keys.pattern("extra_config", f".*(?:{name})"), form))
    has_head = any("lm_head" in name for name in extra.values)
    left_out = common.parts(keys, "modules_to_not_convert") + [HEAD] * (not has_head)
    required = [common.any_of([*blocks, HEAD.pattern])] if (blocks := common.blocks(keys)) else []
    rules.append((ANY, _form(keys, layout)))
    keys.require_all_read(common.IDLE)
    return QuantConfig(rules, left_out, required, named)


def _form(keys: Keys, layout: str) -> Form:
    keys.choice("data_type", ["int", "int_sym", "int_asym"], "int")
    bits = keys.choice("bits", [4] if layout == "awq" else [4, 8])
    has_zeros = not keys.flag("sym", True)
    return Form(layout, Scheme(f"int{bits}", common.group_size(keys), zero_points=has_zeros))
