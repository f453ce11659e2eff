"""A language model: its embedding, its layers and its head, as one forward over packed tokens."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from . import rope
from .errors import UnsupportedError
from .kernels import Launch
from .layer import Layer
from .linear.projection import Projection
from .linear.sharded import Columns
from .norm import RMSNorm
from .parts import Binder, Part


class Scaling(NamedTuple):
    embedding: float = 1.0  # a factor that the embedding does not apply itself
    divisor: float = 1.0  # of the logits
    cap: float | None = None  # on them, after that

    def apply(self, logits: torch.Tensor) -> torch.Tensor:
        logits = logits if self.divisor == 1 else logits / self.divisor
        return logits if self.cap is None else torch.tanh(logits / self.cap) * self.cap


@dataclass(eq=False)
class Decoder(Part):
    backbone: str = "model"  # the path of the module that has the layers
    position_axes: int = 1  # time, height and width are 3
    scaling: Callable[[Any], Scaling] = lambda model: Scaling()
    restarts_after: str | None = None  # the config's key for a length past which the cache is void
    embedding: str = "embed_tokens"
    final_norm: str = "norm"

    @property
    def is_text_only(self) -> bool:
        return self.backbone == "model"

    def bind(self, binder: Binder) -> None:
        backbone = binder[self.backbone]
        binder["model"].claim()
        backbone.claim()
        embedding, layers = backbone[self.embedding], backbone["layers"]
        self.layers = [layers[name].bind(Layer) for name in layers.module._modules]
        name = rope.name_in(backbone.module)
        rotary = [*filter(None, [backbone.module._modules.get(name)])]
        homes = {type(each).__module__ for each in (backbone.module, *rotary, *layers.module)}
        is_plain = type(embedding.module) is nn.Embedding
        if not self.layers or len(homes) > 1:
            raise UnsupportedError("its layers and its rotary embedding are not of one model")
        if not (is_plain or type(embedding.module).__module__ in homes):
            raise UnsupportedError("its embedding is not its architecture's own")
        embedding.claim(weights=["weight"], others=list(embedding.module._buffers), is_called=True)
        if rotary:
            backbone[name].claim(is_called=True)
        self.norm = backbone[self.final_norm].bind(RMSNorm)
        self.head = Projection(binder, "lm_head", norm=self.norm, split=Columns(gathers=True))
        self.sampling = binder.kernel("sampling", "the next token", True, vocab_size=self.head.n)

    def forward(self, launch: Launch, model: Any, ids: Any, states: Any, batch: Any) -> Any:
        """Each sequence's last hidden state, from ids or embeddings that `batch` describes."""
        backbone, scale = model.get_submodule(self.backbone), self.scaling(model).embedding
        x = ids if ids.is_floating_point() else getattr(backbone, self.embedding)(ids)
        x, held = x if scale == 1 else x * scale, iter(states)
        for layer, module in zip(self.layers, backbone.layers, strict=True):
            x = layer.forward(launch, module, x, next(held) if layer.has_state else None, batch)
        return batch.last_tokens(x)

    def logits(self, launch: Launch, model: Any, x: torch.Tensor) -> torch.Tensor:
        norm = model.get_submodule(f"{self.backbone}.{self.final_norm}").weight
        return self.scaling(model).apply(self.head(launch, model, x.to(norm.dtype), norm))

    def stand_ins(self, backbone: Any) -> dict[str, Any]:
        """For a probe: small modules in the place of any further ones."""
        return {}

    def probe_inputs(self, backbone: Any, ids: torch.Tensor, given: list[Any]) -> None:
        """`given` has the further arguments that each layer of a small copy got by position."""
