"""transformers loads all that is not packed. What it would only warn of is refused."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from .errors import CheckpointError
from .repository import QUANTIZATION_KEYS


def load(empty: Any, tensors: Mapping[str, torch.Tensor], is_strict: bool) -> Any:
    """A model like `empty`, on the CPU. Its weights may be views of the tensors.

    With `is_strict`, not even a tensor that is known to be idle may be left over.
    """
    config = copy.deepcopy(empty.config)
    for each in (config, config.get_text_config()):  # or transformers would call a quantizer
        for key in QUANTIZATION_KEYS:
            vars(each).pop(key, None)
    try:
        with torch.device("cpu"):
            model, report = type(empty).from_pretrained(
                None,
                config=config,
                state_dict=dict(tensors),
                dtype=empty.dtype,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
    except RuntimeError as error:
        raise CheckpointError(f"transformers cannot load its tensors: {error}") from error
    for name in sorted(report["missing_keys"]):
        raise CheckpointError(f"the tensor {name} is missing")
    for name, got, wanted in sorted(report["mismatched_keys"]):
        raise CheckpointError(f"{name} is {list(got)}, but config.json asks for {list(wanted)}")
    for name in sorted(report["unexpected_keys"]):
        if is_strict or not _is_idle(model, name):
            raise CheckpointError(f"the tensor {name} has no place in the model of config.json")
    return model


def _is_idle(model: Any, name: str) -> bool:
    """Whether it is another task's head, like BERT's pooler, or a retired buffer, like a mask."""
    modules, (path, _, attribute) = dict(model.named_modules()), name.rpartition(".")
    if path in modules:
        return attribute.startswith("_") or not list(modules[path].parameters(recurse=False))
    stacks = (f"{path}." for path, each in modules.items() if isinstance(each, nn.ModuleList))
    return not name.startswith(tuple(stacks))
