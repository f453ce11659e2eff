"""A layer that has one branch: a mixer or a feed-forward."""

from dataclasses import dataclass
from typing import Any

import torch

from . import probes
from .ffn import FeedForward
from .hybrid import HybridLayer
from .kernels import Launch
from .layer import Branch
from .mixers import Mixer
from .mixers.none import NoMixer
from .parts import Binder, find


@dataclass
class SingleBranchLayer(HybridLayer):
    """Both of its branches name the same modules, and only one of them counts."""

    def bind(self, binder: Binder) -> None:
        self._has_ffn = isinstance(
            find(binder.table, binder[self.ffn_branch.body].module), FeedForward
        )
        super().bind(binder)
        binder.claim("block_type")

    def bind_branch(self, binder: Binder, branch: Branch, kind: Any) -> Any:
        if self._has_ffn == (kind is Mixer):
            return NoMixer() if self._has_ffn else None
        return super().bind_branch(binder, branch, kind)

    def mixer_of(self, layer: Any) -> Any:
        return layer if self._has_ffn else super().mixer_of(layer)

    def finish(self, launch: Launch, layer: Any, x: torch.Tensor, mixed: Any, *own: Any) -> Any:
        if self._has_ffn:
            return self.add_ffn(launch, layer, x, x)
        return self.add_mixed(launch, layer, mixed, x)

    def finish_in_float32(
        self, launch: Launch, layer: Any, residual: Any, mixed: Any, *own: Any
    ) -> None:
        if self._has_ffn:
            residual.add(self.add_ffn(launch, layer, residual.ffn_input(), residual.zeros))
        else:
            residual.add(self.add_mixed(launch, layer, mixed, residual.zeros))

    def finish_unfused(self, layer: Any, x: torch.Tensor, y: torch.Tensor, *own: Any) -> Any:
        return x + (self.ffn_unfused(layer, x) if self._has_ffn else y)

    def idle_bytes(self, layer: Any, tokens: int) -> float:
        return super().idle_bytes(layer, tokens) if self._has_ffn else 0

    def probe(self, layer: Any) -> None:
        if not self._has_ffn:
            return super().probe(layer)
        twin = probes.small(layer, **self.stand_ins())
        probes.compare(twin, lambda x: self.finish_unfused(twin, x, x))
