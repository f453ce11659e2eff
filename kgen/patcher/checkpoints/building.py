"""A model from its config alone, of transformers' own classes: no code that comes with it."""

from collections.abc import Mapping
from typing import Any

import torch
import transformers


def build(model_type: str, table: Mapping[str, Any], dtype: torch.dtype | None, device: str) -> Any:
    """With random weights, or on "meta" with none. The dtype is the config's unless it is given."""
    config: Any = transformers.CONFIG_MAPPING[model_type]
    return from_config(config.from_dict(config._decode_special_floats(dict(table))), dtype, device)


def from_config(config: Any, dtype: torch.dtype | None, device: str) -> Any:
    kinds = (getattr(transformers, name, None) for name in config.architectures or ())
    kind = next((k for k in kinds if getattr(k, "config_class", None) is type(config)), None)
    dtype = dtype or config.dtype or config.get_text_config().dtype or torch.float32
    with torch.device(device):
        if kind is not None:
            return kind._from_config(config, dtype=dtype).eval()
        generates = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        automatic = transformers.AutoModelForCausalLM if generates else transformers.AutoModel
        return automatic.from_config(config, dtype=dtype, trust_remote_code=False).eval()
