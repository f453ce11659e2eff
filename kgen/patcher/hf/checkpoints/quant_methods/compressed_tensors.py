"""compressed-tensors, which llm-compressor writes."""

import re

from ....quantized.scheme import FP4_GROUPS, Scheme
from ..keys import Keys
from ..quant_config import Form, QuantConfig
from . import common

_COMPRESSIONS = ("pack-quantized", "float-quantized", "int-quantized", "naive-quantized")
_FP4 = {f"{name}-pack-quantized": name for name in FP4_GROUPS}
_CLASSES = {"Linear": "", "Embedding": r".*embed_tokens$"}
_SCALES = [
    prefix + name for prefix in ("", "torch.") for name in ("float16", "bfloat16", "float32")
]
# The tensors show whether they are compressed, and the cache stays in 16 bits.
_IDLE = """version format quantization_status global_compression_ratio kv_cache_scheme
    run_compressed dequantize use_optimized_inference"""


def read(keys: Keys) -> QuantConfig:
    keys.table("sparsity_config").choice("format", ["dense"], "dense")  # its zeros are stored
    if keys.get("transform_config"):
        keys.refuse("transform_config", "kgen applies no transforms")
    groups, targets = keys.table("config_groups"), dict[str, Form]()
    for group in map(groups.table, groups.values):
        if "weights" in group.values:
            layout = (group if "format" in group.values else keys).choice(
                "format", (*_COMPRESSIONS, *_FP4)
            )
            form = _fp4_form(group, _FP4[layout]) if layout in _FP4 else _form(group, layout)
            targets |= dict.fromkeys(group.texts("targets"), form)
        group.require_all_read(["targets", "format", "input_activations", "output_activations"])

    def pattern(key: str, target: str) -> re.Pattern[str]:
        if target.startswith("re:"):
            return keys.pattern(key, target.removeprefix("re:"))
        return re.compile(_CLASSES.get(target, f"{re.escape(target)}$"))

    # As its makers rank them: names, then regular expressions, then classes.
    named = {t: form for t, form in targets.items() if not (t in _CLASSES or t.startswith("re:"))}
    ranked = sorted(targets.keys() - named.keys(), key=lambda t: (t in _CLASSES, t))
    rules = [(pattern("config_groups", target), targets[target]) for target in ranked]
    left_out = [pattern("ignore", target) for target in keys.texts("ignore")]
    keys.require_all_read(_IDLE.split())
    return QuantConfig(rules, left_out, named=named)


def _fp4_form(group: Keys, kind: str) -> Form:
    """The activations stay in 16 bits, whatever the checkpoint was made for."""
    weights, size, is_nvfp4 = group.table("weights"), FP4_GROUPS[kind], kind == "nvfp4"
    fixed = {
        "type": "float",
        "num_bits": 4,
        "group_size": size,
        "symmetric": True,
        "dynamic": False,
    }
    for name, value in (fixed | {"strategy": "tensor_group" if is_nvfp4 else "group"}).items():
        weights.choice(name, [value], value)
    weights.choice("actorder", [False, "weight", "static"], False)
    weights.require_all_read(["observer", "observer_kwargs", "zp_dtype", "scale_dtype"])
    return Form("nibbles", Scheme(kind, size), divides=is_nvfp4)


def _form(group: Keys, compression: str) -> Form:
    weights, is_packed = group.table("weights"), compression == "pack-quantized"
    is_float = weights.choice("type", ["int"] if is_packed else ["int", "float"], "int") == "float"
    bits = weights.choice("num_bits", [4, 8] if is_packed else [8], 8)
    size = weights.get("group_size")
    implied = "tensor" if size is None else "channel" if size == -1 else "group"
    strategies = ["tensor", "channel", "group", *["block"] * is_float]
    strategy, rows, columns = weights.choice("strategy", strategies, implied), 1, 0
    if strategy == "group":
        columns = weights.choice("group_size", common.GROUPS)
    elif strategy == "block":
        rows, columns = common.block(weights, "block_structure")
    is_symmetric = weights.choice("symmetric", [True] if is_float else [True, False], True)
    orders = [False, "weight", "static", *[True, "group", "dynamic"] * (not is_float)]
    is_ordered = weights.choice("actorder", orders, False) in orders[3:] and columns > 0
    weights.choice("dynamic", [False], False)
    weights.choice("scale_dtype", _SCALES, "float32")
    weights.require_all_read(["observer", "observer_kwargs", "zp_dtype"])
    rounds_inputs = is_float and group.table("input_activations").get("type") == "float"
    kind = "fp8" if is_float else f"int{bits}"
    scheme = Scheme(kind, columns, rows, not is_symmetric, is_ordered, rounds_inputs)
    return Form(compression if is_packed else "bytes", scheme, strategy == "tensor")
