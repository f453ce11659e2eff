"""Runs a decoder's prefill and its steps, in CUDA graphs. It knows parts, and no architecture."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from .. import rope
from ..decoder import Decoder
from ..kernels import Found
from ..mixers import Mixer, Settings


class Snapshot(NamedTuple):
    """A model as it is for one call."""

    decoder: Decoder
    module: Any
    kernels: dict[str, Found]
    like: torch.Tensor  # a weight in the activations' dtype
    dtype: torch.dtype  # of its products, which autocast may make another
    weights: list[torch.Tensor]  # all that a step reads
    mixers: list[tuple[Mixer, Any, Settings]]  # those that have a state, with their modules
    group: Any  # of the processes that share its weights, if there are several

    @property
    def backbone(self) -> Any:
        return self.module.get_submodule(self.decoder.backbone)

    @property
    def embedding(self) -> Any:
        return getattr(self.backbone, self.decoder.embedding)

    @property
    def rotary(self) -> Any:
        return self.backbone._modules.get(rope.name_in(self.backbone))

    def largest(self, values: Sequence[int]) -> Sequence[int]:
        """Each value's maximum over the ranks, so that all of them decide alike."""
        if self.group is None:
            return values
        found = self.like.new_tensor(values, dtype=torch.int64)
        dist.all_reduce(found, dist.ReduceOp.MAX, self.group)
        return found.tolist()
