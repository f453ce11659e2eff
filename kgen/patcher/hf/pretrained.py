"""Lets transformers load a model with plain weights. No code that comes with it runs."""

from typing import Any

import torch
import transformers


def load(source: Any, device: Any, dtype: torch.dtype | None, revision: str | None) -> Any:
    """`from_pretrained`, but it refuses what that would only warn of."""
    options: Any = {"revision": revision, "trust_remote_code": False}
    config = transformers.AutoConfig.from_pretrained(source, **options)
    keys = ("quantization_config", "compression_config")
    if any(getattr(each, key, None) for each in (config, config.get_text_config()) for key in keys):
        raise ValueError(f"{source}: is quantized; `kgen init --model` makes a folder for that")
    device = ("cuda" if torch.cuda.is_available() else "cpu") if device is None else device
    model, report = class_of(config).from_pretrained(
        source, dtype=dtype or "auto", use_safetensors=True, output_loading_info=True, **options
    )
    for kind in ("missing", "unexpected"):
        for name in sorted(report[f"{kind}_keys"]):
            raise ValueError(f"{source}: the tensor {name} is {kind}")
    return model.to(device)


def class_of(config: Any) -> Any:
    """The one that it names, or else one that generates if there is any."""
    named = (getattr(transformers, name, None) for name in config.architectures or ())
    tasks = ("MODEL_FOR_CAUSAL_LM", "MODEL_FOR_IMAGE_TEXT_TO_TEXT", "MODEL")
    mappings = (getattr(transformers, f"{task}_MAPPING") for task in tasks)
    mapped = (each[type(config)] for each in mappings if type(config) in each)
    kinds = [kind[0] if isinstance(kind, tuple | list) else kind for kind in mapped]
    # A multimodal config may map to its text model, which cannot be built from it.
    own = [kind for kind in (*named, *kinds) if getattr(kind, "config_class", None) is type(config)]
    for kind in own or kinds:
        return kind
    raise ValueError(f"transformers has no model of the type {config.model_type}")
