"""A decoder with an embedding for each layer, and whose last layers may share earlier caches.

Those layers add nothing to any cache. So of a prompt they need only the last token, as a step.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from .. import probes
from ..batch import Batch, Past
from ..decoder import Decoder, Scaling
from ..errors import UnsupportedError
from ..kernels import Launch
from ..linear.projection import Projection
from ..norm import RMSNorm
from ..parts import Binder
from ..probes import HIDDEN

_SCALES = ("per_layer_model_projection_scale", "per_layer_input_scale")
_PLACEHOLDERS = ("image_token_id", "video_token_id", "audio_token_id")


def _scaling(model: Any) -> Scaling:
    return Scaling(cap=model.config.get_text_config().final_logit_softcapping)


@dataclass(eq=False)
class GemmaDecoder(Decoder):
    scaling: Callable[[Any], Scaling] = _scaling

    def bind(self, binder: Binder) -> None:
        super().bind(binder)
        backbone = binder[self.backbone]
        self._states = _states_of([layer.self_attn for layer in backbone.module.layers])
        self._width = getattr(backbone.module, "hidden_size_per_layer_input", 0)
        if self._width:
            backbone.claim("hidden_size_per_layer_input", *_SCALES)
            embedding = backbone["embed_tokens_per_layer"]
            embedding.claim(others=["weight", *embedding.module._buffers], is_called=True)
            self._projection = Projection(backbone, "per_layer_model_projection")
            norm = backbone["per_layer_projection_norm"]
            part = norm.bind(RMSNorm)
            # The norm undoes the factor on its input, except beside its eps.
            eps = part.eps / backbone.module.per_layer_model_projection_scale**2
            entry = part.then("add")
            entry["eps"] = float(f"{eps:.7g}")
            self._norm = norm.kernel(**entry)

    def forward(self, launch: Launch, model: Any, ids: Any, states: Any, batch: Any) -> Any:
        backbone, ids = model.get_submodule(self.backbone), self._without_placeholders(model, ids)
        x, is_cut = backbone.embed_tokens(ids), False
        inputs = self._layer_inputs(launch, backbone, ids, x) if self._width else None
        for index, (layer, module) in enumerate(zip(self.layers, backbone.layers, strict=True)):
            if not (layer.has_state or is_cut):
                inputs = inputs if inputs is None else batch.last_tokens(inputs)
                x, batch, is_cut = batch.last_tokens(x), _as_step(batch), True
                if not len(x):  # no prompt ends in this chunk
                    return x
            own = [] if inputs is None else [inputs.narrow(1, index * self._width, self._width)]
            x = layer.forward(launch, module, x, states[self._states[index]], batch, *own)
        return batch.last_tokens(x)

    def _without_placeholders(self, model: Any, ids: torch.Tensor) -> torch.Tensor:
        """A multimodal model embeds them as padding, even where it has drawn one itself."""
        for name in () if self.is_text_only else _PLACEHOLDERS:
            if (token := getattr(model.config, name, None)) is not None:
                ids = ids.masked_fill(ids == token, model.config.text_config.pad_token_id)
        return ids

    def _layer_inputs(self, launch: Launch, backbone: Any, ids: Any, x: torch.Tensor) -> Any:
        weight = backbone.per_layer_projection_norm.weight
        x = x.to(weight.dtype)  # it is float32 under autocast
        own = (backbone.embed_tokens_per_layer(ids), self._projection(launch, backbone, x))
        embedded, projected = (each.to(x.dtype).unflatten(1, (-1, self._width)) for each in own)
        summed = launch(self._norm, projected, embedded, weight)
        return summed.mul_(backbone.per_layer_input_scale).flatten(1)

    def stand_ins(self, backbone: Any) -> dict[str, Any]:
        if not self._width:
            return {}
        weight = probes.random(probes.VOCABULARY, width := len(self.layers) * self._width)
        table = probes.small(backbone.embed_tokens_per_layer, weight=weight, padding_idx=None)
        return {
            "embed_tokens_per_layer": table,
            "per_layer_model_projection": probes.Linear(HIDDEN, width),
            "per_layer_projection_norm": probes.small(backbone.per_layer_projection_norm),
        }

    def probe_inputs(self, backbone: Any, ids: torch.Tensor, given: list[Any]) -> None:
        if not self._width:
            return
        first, second = (getattr(backbone, name) for name in _SCALES)
        projected = backbone.per_layer_model_projection(backbone.embed_tokens(ids)) * first
        normalized = backbone.per_layer_projection_norm(projected.unflatten(2, (-1, self._width)))
        expected = (normalized.flatten(2) + backbone.embed_tokens_per_layer(ids)) * second
        probes.require_close("a layer's own input", torch.cat([g[0] for g in given], 2), expected)


def _states_of(attentions: list[Any]) -> list[int]:
    """For each layer, the one whose cache it reads."""
    owners, stored = [], {}
    for index, module in enumerate(attentions):
        if module.store_full_length_kv:
            stored[module.layer_type] = index
        owners.append(stored.get(module.layer_type) if module.is_kv_shared_layer else index)
    shares = [module.is_kv_shared_layer for module in attentions]
    if None in owners or shares != sorted(shares):
        raise UnsupportedError("the layers that share a cache are not its last ones")
    return owners  # type: ignore[return-value]


def _as_step(batch: Any) -> Any:
    """Of the tokens whose logits are wanted, which are in the cache by now."""
    if isinstance(batch, Batch):
        if batch.counts is None:
            return batch
        ends = batch.counts
        windows = defaultdict[int, torch.Tensor](lambda: torch.zeros_like(ends))
        entries = torch.arange(len(ends), dtype=ends.dtype, device=ends.device) * batch.tokens
        return Batch(batch.sequences, 1, batch.tables, Past(ends, windows, entries + ends - 1))
    if batch.starts is None:
        return batch
    rows, positions = batch.rows[batch.lasts], batch.positions[batch.lasts]
    tables = {paging: table[rows] for paging, table in batch.page_tables.items()}
    return type(batch)(tables, positions + 1, positions, batch.lasts, tables=batch.tables)
