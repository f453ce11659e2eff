"""GPTQ and AWQ, as AutoGPTQ, AutoAWQ, GPTQModel, auto-round and transformers describe them."""

from ....quantized.scheme import Scheme
from ..keys import Keys
from ..quant_config import Form, QuantConfig
from . import common

_FORMAT = ("checkpoint_format", "format", "version")


def read(keys: Keys) -> QuantConfig:
    keys.choice("is_marlin_format", [False], False)
    return common.dynamic_scheme(keys, _gptq)


def read_awq(keys: Keys) -> QuantConfig:
    if str(keys.get("backend")).lower() == "llm-awq":
        keys.refuse("backend", "kgen reads only the layout of AutoAWQ")
    return common.dynamic_scheme(keys, _awq)


def _gptq(keys: Keys) -> Form:
    layout, size = keys.synonyms(_FORMAT, ["gptq", "gptq_v2"], "gptq"), _integer_groups(keys)
    is_ordered = keys.flag("desc_act") and not keys.flag("static_groups") and size > 0
    bits, zero_points = keys.choice("bits", [4, 8]), not keys.flag("sym", True)
    return Form(layout, Scheme(f"int{bits}", size, 1, zero_points, is_ordered))


def _awq(keys: Keys) -> Form:
    keys.synonyms(_FORMAT, ["gemm"], "gemm")
    keys.choice("bits", [4], 4)
    keys.flag("desc_act")  # this layout has no order, whatever the search took
    # transformers writes sym = true beside zero points, and an override may name only sym.
    has_zeros = keys.flag("zero_point", True) | (not keys.flag("sym", True))
    return Form("awq", Scheme("int4", _integer_groups(keys), zero_points=has_zeros))


def _integer_groups(keys: Keys) -> int:
    keys.choice("pack_dtype", ["int32", "torch.int32"], "int32")
    keys.choice("data_type", ["int"], "int")
    return common.group_size(keys)
