"""Each `quant_method`'s config. A key is honoured, known to be idle, or refused by its name."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from ..keys import Keys
from ..quant_config import QuantConfig, Renaming
from ..repository import QUANTIZATION_KEYS
from . import auto_round, compressed_tensors, fp8, gptq, modelopt, mxfp4

_READERS: dict[str, Callable[[Keys], QuantConfig]] = {
    "fp8": fp8.read,
    "fbgemm_fp8": fp8.read_fbgemm,
    "compressed-tensors": compressed_tensors.read,
    "gptq": gptq.read,
    "awq": gptq.read_awq,
    "auto-round": auto_round.read,
    "modelopt": modelopt.read,
    "mxfp4": mxfp4.read,
}
# A maker names modules as the checkpoint does, or as the transformers that it ran on.
_MULTIMODAL: list[Renaming] = [
    (r"^model\.(?!language_model\.)", [""]),
    (r"^model\.language_model\.", ["model.", "language_model.", "language_model.model."]),
    (r"^lm_head$", ["language_model.lm_head"]),
]
_MIXTRAL: list[Renaming] = [
    (r"\.mlp\.", [".block_sparse_moe."]),
    (r"\.(gate_proj|w1)$", [".gate_proj", ".w1"]),
    (r"\.(down_proj|w2)$", [".down_proj", ".w2"]),
    (r"\.(up_proj|w3)$", [".up_proj", ".w3"]),
]
_GRANITE: list[Renaming] = [
    (r"\.experts\.\d+\.(gate|up)_proj$", [".input_linear"]),
    (r"\.experts\.\d+\.down_proj$", [".output_linear"]),
    (r"\.router$", [".router.layer"]),
]
_BY_MODEL: dict[str, list[Renaming]] = {
    **dict.fromkeys(("mixtral", "minimax_m2", "lfm2_moe"), _MIXTRAL),
    "granitemoehybrid": _GRANITE,
    "nemotron_h": [(r"^model\.", ["backbone."])],
}

Beside = Callable[[str], dict[str, Any] | None]  # reads a JSON file next to config.json


def of_config(config: Mapping[str, Any], beside: Beside = lambda name: None) -> QuantConfig | None:
    """From a whole config.json, and the makers' own files. A plain model has none."""
    tables = [each for each in (config, config.get("text_config")) if isinstance(each, Mapping)]
    stated = (Keys(t[key], key) for t in tables for key in QUANTIZATION_KEYS if t.get(key))
    if (keys := _completed(next(stated, None), beside)) is None:
        return None
    renamings = _MULTIMODAL if config.keys() & {"vision_config", "text_config"} else []
    own = (each for table in tables for each in _BY_MODEL.get(str(table.get("model_type")), []))
    return replace(_read(keys), renamings=[*renamings, *own])


def _completed(keys: Keys | None, beside: Beside) -> Keys | None:
    """Some makers have a file of their own. config.json, which transformers reads, outranks it."""
    for method, name in (("modelopt", "hf_quant_config.json"), ("gptq", "quantize_config.json")):
        if keys is not None and keys.values.get("quant_method", method) != method:
            continue
        if (table := beside(name)) is None:
            continue
        own = Keys(table, name)
        nested = own.values.pop("quantization", {})  # ModelOpt's
        values = {"quant_method": method} | own.values | Keys(nested, name).values
        return Keys(values | keys.values, keys.path) if keys else Keys(values, name)
    return keys


def _read(keys: Keys) -> QuantConfig:
    return _READERS[keys.choice("quant_method", list(_READERS))](keys)
