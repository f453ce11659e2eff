"""transformers loads all that is not packed. What it would only warn of is refused."""

import copy
import re
from collections.abc import Mapping
from typing import Any

import torch

from ..architectures import ARCHITECTURES, MULTIMODAL
from .errors import CheckpointError
from .quant_methods import CONFIG_KEYS


def load(empty: Any, tensors: Mapping[str, torch.Tensor], is_quantized: bool) -> Any:
    """A model like `empty`, on the CPU. Its weights may be views of the tensors."""
    config = copy.deepcopy(empty.config)
    for each in (config, config.get_text_config()):  # or transformers would call a quantizer
        for key in CONFIG_KEYS:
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
    is_described = config.model_type in ARCHITECTURES.keys() | MULTIMODAL.keys()
    for name in sorted(report["unexpected_keys"]):
        if is_quantized or is_described or not _is_of_another_task(model, name):
            raise CheckpointError(f"the tensor {name} has no place in the model of config.json")
    return model


def _is_of_another_task(model: Any, name: str) -> bool:
    """Like BERT's pooler under a masked model: of a module that this class does not build."""
    owner = name.rpartition(".")[0]
    return owner not in dict(model.named_modules()) and not re.search(r"\.\d+\.", name)
