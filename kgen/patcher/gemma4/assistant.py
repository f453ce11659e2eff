"""Gemma 4's assistants, whose layers read the target's caches and add nothing to them."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..decoder import Decoder
from ..engine import Snapshot
from ..engine.paged import runner
from ..engine.speculation.drafter import Choose, Drafter, last_tokens
from ..engine.speculation.model import PagedModel
from ..engine.speculation.mtp import keep_accepted
from ..engine.speculation.workspace import Workspace
from ..errors import UnsupportedError
from ..kernels import Launch
from ..linear.projection import Projection
from ..parts import Binder


class SharedCacheDrafter(Drafter):
    """Every draft of a round has the position of the last known token."""

    model: Snapshot

    def __init__(self, model: Snapshot, target: Snapshot, key: object, most: int) -> None:
        layers: Any = zip(model.decoder.layers, model.backbone.layers, strict=True)
        modules = [(layer.mixer.mixer, layer.mixer_of(each)) for layer, each in layers]
        mixers = [(mixer, module, mixer.settings(module)) for mixer, module in modules]
        self.model, self.key, self.most = model._replace(mixers=mixers), key, most
        caches = {_cache_of(each): index for index, each in enumerate(target.mixers)}
        hidden = model.module.backbone_hidden_size
        if not caches.keys() >= {*map(_cache_of, mixers)} or hidden != target.decoder.head.k:
            raise UnsupportedError("it was made for another model")
        if model.dtype != target.dtype:
            raise UnsupportedError("its dtype is not the model's")
        self._layers = [caches[_cache_of(each)] for each in mixers]

    def open(self, workspace: Workspace, target: PagedModel, lengths: Any) -> None:
        self._target, shape = target, (len(lengths), target.model.decoder.head.k)
        self._hidden = workspace.tensor("hidden", self.model.dtype, *shape).zero_()

    def read(self, tokens: Any, starts: Any, ends: Any, hidden: Any, calls: Counter[str]) -> None:
        self._hidden[runner.to_device(np.flatnonzero(starts < ends), tokens.device)] = hidden

    def draft(self, launch: Launch, tokens: Any, lengths: Any, count: int, choose: Choose) -> Any:
        target, module, decoder = self._target, self.model.module, self.model.decoder
        assert isinstance(decoder, AssistantDecoder)
        batch = target.batch(lengths - 1, 1)._replace(positions=(lengths - 1).clamp_(min=0))
        batch = runner.with_tables(self.model, batch)
        states = [target.memory.states[index] for index in self._layers]
        drafts, hidden = (
            [*last_tokens(tokens, lengths, 1)],
            target.model.backbone.norm(self._hidden),
        )
        for index in range(count):
            x = torch.cat([target.model.embedding(drafts[-1]), hidden], -1)
            logits, hidden = decoder.predict(launch, module, x, states, batch)
            drafts.append(choose(logits, index))
        return torch.stack(drafts[1:])

    def follow(self, launch: Launch, hidden: Any, chosen: Any, lengths: Any, accepted: Any) -> None:
        keep_accepted(hidden, accepted, self._hidden)


@dataclass(eq=False)
class AssistantDecoder(Decoder):
    drafter = SharedCacheDrafter

    def bind(self, binder: Binder) -> None:
        super().bind(binder)
        self._norm = binder["model.norm"].kernel(**self.norm.entry)
        self._pre = Projection(binder, "pre_projection")
        self._post = Projection(binder, "post_projection")

    def predict(self, launch: Launch, model: Any, x: Any, states: Any, batch: Any) -> Any:
        """The logits, and the hidden state that takes the place of the target's."""
        x = self._pre(launch, model, x)
        for layer, module, state in zip(self.layers, model.model.layers, states, strict=True):
            x = layer.forward(launch, module, x, state, batch)
        logits, x = self.logits(launch, model, x), launch(self._norm, x, model.model.norm.weight)
        if (head := model.masked_embedding) is not None:  # only the best clusters' tokens count
            clusters = head.centroids(x).topk(head.centroid_intermediate_top_k).indices
            kept = head.token_ordering.view(head.num_centroids, -1)[clusters].flatten(1).long()
            logits = torch.full_like(logits, -math.inf).scatter_(1, kept, logits.gather(1, kept))
        return logits, self._post(launch, model, x)


def _cache_of(layer: Any) -> tuple[int, ...]:
    mixer, _, settings = layer
    return settings.window, mixer.counts[1], mixer.head_dim
