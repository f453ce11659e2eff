"""FP8, as transformers, DeepSeek, GPTQModel, auto-round and FBGEMM describe it."""

from ....quantized.scheme import Scheme
from ..keys import Keys
from ..quant_config import Form, QuantConfig
from . import common

_E4M3 = ("e4m3", "float8_e4m3", "float8_e4m3fn", "fp8")
# The block size and the tensors say all that the first ones do. The cache stays in 16 bits.
_IDLE = """group_size desc_act pack_dtype modules_to_convert kv_cache_scheme kv_cache_quant_algo"""


def read(keys: Keys) -> QuantConfig:
    keys.choice("activation_scheme", ["dynamic", "static"], "dynamic")
    keys.choice("scale_fmt", ["float", "ue8m0"], "float")
    keys.choice("expert_dtype", ["fp8"], "fp8")
    # transformers skips the head unless a list takes its place. GPTQModel has lm_head.
    has_list = bool(keys.get("modules_to_not_convert") or keys.get("ignored_layers"))
    return common.dynamic_scheme(keys, _form, skips_head=not has_list)


def read_fbgemm(keys: Keys) -> QuantConfig:
    keys.get("activation_scale_ub")  # it would clip outliers, which our inputs keep
    rows = Form("bytes", Scheme("fp8", 0, fp8_activations=True))
    return common.dynamic_scheme(keys, lambda _: rows, not keys.get("modules_to_not_convert"))


def _form(keys: Keys) -> Form:
    for name in ("fmt", "format", "checkpoint_format"):
        keys.choice(name, _E4M3, "e4m3")
    for name in _IDLE.split():
        keys.get(name)
    keys.choice("bits", [8], 8)
    keys.choice("sym", [True], True)
    keys.choice("data_type", ["fp", "fp8"], "fp")
    # Only GPTQModel writes these. It rounds no inputs, and divides by weight_scale_inv.
    divides = bool(keys.values.keys() & {"weight_scale_semantics", "weight_scale_method"})
    keys.choice("weight_scale_semantics", ["inverse"], "inverse")
    usual = "block" if keys.get("weight_block_size") else "row" if divides else "tensor"
    method = keys.choice("weight_scale_method", ["tensor", "row", "block"], usual)
    rows, columns = common.block(keys, "weight_block_size") if method == "block" else (1, 0)
    scheme = Scheme("fp8", columns, rows, fp8_activations=not divides)
    return Form("bytes", scheme, method == "tensor", divides)
