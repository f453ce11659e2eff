"""A model of transformers from its config.json alone, without any code that comes with it."""

from collections.abc import Mapping
from typing import Any

from kgen.kit import fields
from kgen.kit.errors import KgenError, describe_causes, quote
from kgen.planner.config import Document

_MOST_LAYERS = 4096


def build(document: Document, device: str) -> Any:
    """With random weights, packed if its config says so, or on "meta" with none."""
    if document.quant_config is None or device == "meta":
        return _build(document, device)
    import torch

    from kgen.planner import random_weights

    model = _build(document, "meta")
    random_weights.materialize(model, document.quant_config.scheme_of, torch.device(device))
    return model


def _build(document: Document, device: str) -> Any:
    named = f"{document.source}: {quote(document.keys.get('architectures') or document.model_type)}"
    try:
        import torch

        from kgen.patcher.hf.building import from_config
    except ImportError:
        raise KgenError(f"{named} takes transformers to build; install it") from None
    try:
        config = _config(document)
        if getattr(config.get_text_config(), "num_hidden_layers", 0) > _MOST_LAYERS:
            raise ValueError(f"num_hidden_layers is over {_MOST_LAYERS}")
        return from_config(config, getattr(torch, document.dtype), device)
    except Exception as error:
        causes = describe_causes(error)
        raise KgenError(f"{named} is nothing that transformers can build: {causes}") from error


def _config(document: Document) -> Any:
    """transformers supplies the defaults, and checks the values."""
    from transformers import CONFIG_MAPPING

    name = document.model_type
    name = name if name in CONFIG_MAPPING else fields.normalize(name)
    if name == "mistral" and "layer_types" in document.keys:  # as `AutoConfig` reads such a file
        name = "ministral"
    kind: Any = CONFIG_MAPPING[name]
    table = _respelled(document.raw, kind)
    table.pop("model_type", None)
    return kind.from_dict(kind._decode_special_floats(table))


def _respelled(table: Mapping[str, Any], kind: Any) -> dict[str, Any]:
    """Its keys and numbers as transformers spells them. The dtype has been read already."""
    found = {}
    for key, value in table.items():
        key = normal if hasattr(kind, normal := fields.normalize(key)) else key
        if isinstance(value, str) and value.isdecimal() and type(getattr(kind, key, None)) is int:
            value = int(value)
        if key == "text_config" and isinstance(value, Mapping):
            value = _respelled(value, kind.sub_configs.get(key))
        if normal not in ("dtype", "torch_dtype") and (value or normal != "quantization_config"):
            found[key] = value
    return found
