"""Lets transformers build a model from its config. No code that comes with it runs."""

from typing import Any

import torch

from .pretrained import class_of


def from_config(config: Any, dtype: torch.dtype | None, device: str) -> Any:
    """With random weights, or on "meta" with none. The dtype is the config's unless it is given."""
    dtype = dtype or config.dtype or config.get_text_config().dtype or torch.float32
    with torch.device(device):
        return class_of(config)._from_config(config, dtype=dtype).eval()
