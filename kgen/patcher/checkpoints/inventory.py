"""A checkpoint's tensors under the model's own names. Each must be claimed, and fit."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from .errors import CheckpointError
from .files import Stored

FLOATS = ("F16", "BF16", "F32")
# Kernels scale their inputs as they go, the cache stays in 16 bits, and angles are computed anew.
_NEEDLESS = (
    r"\.(input|output|activation|q|k|v|kv|prob)_(scale|zero_point)$",
    r"rotary_emb\.inv_freq$",
    r"(^|\.)position_ids$",
)


class Inventory:
    def __init__(self, tensors: Mapping[str, Stored], model: Any) -> None:
        steps = [s for s in get_model_conversion_mapping(model) if isinstance(s, WeightRenaming)]
        self._left = {rename_source_key(n, steps, [])[0]: each for n, each in tensors.items()}
        prefix = f"{model.base_model_prefix}."
        if model.base_model is not model and not any(n.startswith(prefix) for n in self._left):
            self._left = {prefix + name: each for name, each in self._left.items()}
        self._needless = [*_NEEDLESS, *(model._keys_to_ignore_on_load_unexpected or ())]

    def peek(self, name: str) -> Stored | None:
        return self._left.get(name)

    def claim(self, name: str, dtypes: Sequence[str], *shapes: Sequence[int]) -> Stored:
        """It must have one of the dtypes, and one of the shapes."""
        if (stored := self._left.pop(name, None)) is None:
            raise CheckpointError(f"the tensor {name} is missing")
        if stored.dtype not in dtypes or stored.shape not in map(tuple, shapes):
            raise CheckpointError(
                f"{stored} is {stored.dtype} {list(stored.shape)}, "
                f"but config.json asks for {' or '.join(dtypes)} {list(shapes[0])}"
            )
        return stored

    def require_all_claimed(self) -> None:
        for name, stored in self._left.items():
            if not any(re.search(pattern, name) for pattern in self._needless):
                raise CheckpointError(f"{stored} has no place in the model of config.json")
