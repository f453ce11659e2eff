"""Float32 weights under autocast: 16-bit copies for one call, and a float32 residual stream."""

import copy
from typing import Any

import torch

from ...kernels import Launch
from ...layer import Layer
from .. import Snapshot


class Cast:
    """Autocast makes such copies in each forward."""

    def __init__(self, model: Snapshot, weights: list[torch.Tensor]) -> None:
        """`weights` are those that the kernels need in the dtype of their products."""
        self._sources = weights
        self._copies = [torch.empty_like(weight, dtype=model.dtype) for weight in weights]
        self.refresh()
        by_source = dict(zip(map(id, weights), self._copies, strict=True))
        called = (model.embedding, model.rotary)
        twins = {id(module): module for module in called}
        module = _twin(model.module, by_source, twins)
        decoder: Any = copy.copy(model.decoder)
        decoder.layers = [_Float32Layer(layer, model.dtype) for layer in decoder.layers]
        mixers = [(mixer, twins[id(own)], settings) for mixer, own, settings in model.mixers]
        like = by_source[id(model.like)]
        self.model = model._replace(decoder=decoder, module=module, like=like, mixers=mixers)

    def refresh(self) -> None:
        torch._foreach_copy_(self._copies, self._sources)


class _Float32Layer:
    """A 16-bit residual stream would be twice as far from what the trainer computes."""

    def __init__(self, layer: Layer, dtype: torch.dtype) -> None:
        self._layer, self._dtype, self.has_state = layer, dtype, layer.has_state

    def forward(self, launch: Launch, module: Any, x: Any, state: Any, batch: Any) -> Any:
        layer, rounded = self._layer, x.to(self._dtype)
        zeros = torch.zeros_like(rounded)  # in the place of the residual that the kernels add
        projected = layer.project(launch, module, rounded)
        mixed = layer.mixer.mix(launch, layer.mixer_of(module), projected, state, batch)
        x += layer.add_mixed(launch, module, mixed, zeros)
        return x.add_(layer.add_ffn(launch, module, x.to(self._dtype), zeros))


def has_float32_form(layer: Layer) -> bool:
    is_usual = (type(layer).forward, type(layer).finish) == (Layer.forward, Layer.finish)
    return is_usual and layer.has_state


def _twin(module: Any, copies: dict[int, torch.Tensor], twins: dict[int, Any]) -> Any:
    """Like the module, with those copies in the place of their sources."""
    if module is not None and id(module) not in twins:
        twin = twins[id(module)] = object.__new__(type(module))
        vars(twin).update(vars(module))
        for kind in ("_parameters", "_buffers"):
            vars(twin)[kind] = {n: copies.get(id(t), t) for n, t in vars(module)[kind].items()}
        twin._modules = {n: _twin(child, copies, twins) for n, child in module._modules.items()}
    return twins.get(id(module))
