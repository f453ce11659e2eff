"""NVIDIA's ModelOpt, in config.json or in its own hf_quant_config.json."""

import fnmatch
import re

from ....quantized.scheme import FP4_GROUPS, Scheme
from ..keys import Keys
from ..quant_config import ANY, Form, QuantConfig
from . import common

_FORMS = {
    "fp8": Form("bytes", Scheme("fp8", 0, fp8_activations=True), one_scale=True),
    "fp8_per_channel_per_token": Form("bytes", Scheme("fp8", 0, fp8_activations=True)),
    "w8a16": Form("bytes", Scheme("int8", 0)),
    **dict.fromkeys(
        ("nvfp4", "w4a16_nvfp4"), Form("nibbles", Scheme("nvfp4", FP4_GROUPS["nvfp4"]))
    ),
}
_BLOCKS, _MIXED = "fp8_pb_wo", "mixed_precision"
# config_groups restates quant_algo, and the cache stays in 16 bits.
_IDLE = """producer quant_library config_groups kv_cache_scheme kv_cache_quant_algo
    kv_cache_quantized_layers kv_cache_schema_version kv_cache_deployment_supported"""


def read(keys: Keys) -> QuantConfig:
    algorithm = keys.choice("quant_algo", [*_FORMS, _BLOCKS, _MIXED, None])
    rules, named = [], {}
    if algorithm == _MIXED:
        layers = keys.table("quantized_layers")
        for name in layers.values:
            own = layers.table(name)
            named[name] = _form(own)
            own.require_all_read()
    elif algorithm is not None:  # else only the cache is quantized
        rules.append((ANY, _form(keys)))
    wildcards = keys.texts("exclude_modules") + keys.texts("ignore")
    keys.require_all_read(_IDLE.split())
    left_out = [re.compile(rf"(.*\.)?{fnmatch.translate(each)}") for each in wildcards]
    return QuantConfig(rules, left_out, named=named)


def _form(keys: Keys) -> Form:
    algorithm = keys.choice("quant_algo", [*_FORMS, _BLOCKS])
    if algorithm.endswith("nvfp4"):
        keys.choice("group_size", [FP4_GROUPS["nvfp4"]], FP4_GROUPS["nvfp4"])
    if algorithm != _BLOCKS:
        keys.get("group_size")  # early versions write it for every algorithm
        return _FORMS[algorithm]
    size = keys.choice("group_size", [each for each in common.GROUPS if each <= 256], 128)
    return Form("bytes", Scheme("fp8", size, size))
