"""A checkpoint's tensors under the model's own names. transformers gets the unclaimed ones."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from .errors import CheckpointError
from .files import Stored
from .quant_config import MARKS, stack_of

FLOATS = ("F16", "BF16", "F32")
# Kernels scale their inputs as they go, and the cache stays in 16 bits.
_IDLE = re.compile(
    r"[._](input|input_global|output|activation|act|q|k|v|kv|prob)_(scale|zero_point)(_ub)?$"
)
# These follow their weight, which is all that some of transformers' renamings name.
_ROLE = re.compile(r"(?<=\.weight)_(scale|scale_inv|packed)$")


class Inventory:
    def __init__(self, tensors: Mapping[str, Stored], model: Any) -> None:
        steps = [s for s in get_model_conversion_mapping(model) if isinstance(s, WeightRenaming)]
        self._wanted, self._left = model.state_dict(), dict[str, Stored]()
        self._ignored = model._keys_to_ignore_on_load_unexpected or ()
        modules, prefix = dict(model.named_modules()), f"{model.base_model_prefix}."
        for stored in tensors.values():
            weight = _ROLE.sub("", stored.name)
            name = rename_source_key(weight, steps, [])[0] + stored.name.removeprefix(weight)
            # A checkpoint of the base model may fill one with a head, and the other way round.
            others = (name, prefix + name, name.removeprefix(prefix), stored.name)
            name = next(
                (each for each in others if stack_of(each.rpartition(".")[0]) in modules), name
            )
            first = self._left.setdefault(name, stored)
            if first is not stored and not torch.equal(
                first.read().double(), stored.read().double()
            ):
                raise CheckpointError(f"{first} and {stored} differ, but are both {name}")

    def peek(self, name: str) -> Stored | None:
        return self._left.get(name)

    def has_marks_within(self, path: str) -> bool:
        """Whether any module below this one is quantized."""
        below = (name for name in self._left if name.startswith(f"{path}."))
        return any(name.rpartition(".")[2] in MARKS for name in below)

    def check(self, name: str, dtypes: Sequence[str], *shapes: Sequence[int]) -> Stored:
        """It must have one of the dtypes, and one of the shapes."""
        if (stored := self.peek(name)) is None:
            raise CheckpointError(f"the tensor {name} is missing")
        if stored.dtype not in dtypes or stored.shape not in map(tuple, shapes):
            raise CheckpointError(
                f"{stored} is {stored.dtype} {list(stored.shape)}, "
                f"but config.json asks for {' or '.join(dtypes)} {list(shapes[0])}"
            )
        return stored

    def claim(self, name: str, dtypes: Sequence[str], *shapes: Sequence[int]) -> Stored:
        self.check(name, dtypes, *shapes)
        return self._left.pop(name)

    def drop_idle_scales(self) -> None:
        left = self._left.items()
        self._left = {n: each for n, each in left if n in self._wanted or not _IDLE.search(n)}

    def unclaimed(self) -> dict[str, torch.Tensor]:
        """By their stored names. transformers would take a quantized one for a plain weight."""
        for name, stored in self._left.items():
            like = self._wanted.get(name)
            if like is None:
                is_quantized = stored.dtype.startswith(("F8", "I8", "U8"))
            else:
                is_quantized = like.is_floating_point() and stored.dtype not in (*FLOATS, "F64")
            if is_quantized and not any(re.search(pattern, name) for pattern in self._ignored):
                raise CheckpointError(
                    f"{stored} is {stored.dtype}, but config.json does not say how it is "
                    "quantized, or it has no scale"
                )
        return {stored.name: stored.read() for stored in self._left.values()}
