"""Keeps the decode step in line with a model whose modules change after `patch`."""

from typing import Any

from .. import guard
from ..kernels import Kernels
from ..report import Patch
from . import adapters, probe
from .decoder import Decoder, Inspected


class Binding:
    """Merging an adapter or resizing the embeddings calls for a new decoder, which this builds."""

    def __init__(self, patch: Patch, name: str, model: Any, kernels: Kernels) -> None:
        """`name` is that of the model's `generate` in the patch's report."""
        self._name, self._kernels, self._layout = name, kernels, _layout(model)
        self._decoder = self._build(patch, model)
        self._probed: dict[Decoder, str | None] = {}

    def inspect(self, patch: Patch, model: Any) -> tuple[Decoder, Inspected] | str:
        """Or why no decoder would give what the model's forward gives now."""
        found = self._inspect(self._decoder, model)
        # Only a call that would fall back pays for this, and each layout is built only once.
        if isinstance(found, str) and (layout := _layout(model)) != self._layout:
            self._layout, decoder = layout, self._build(patch, model)
            # The last one that worked may serve a copy, or this model once its adapter is gone.
            if isinstance(self._decoder, str) or not isinstance(decoder, str):
                self._decoder = decoder
                return self._inspect(decoder, model)
        return found

    def _build(self, patch: Patch, model: Any) -> Decoder | str:
        try:
            decoder = Decoder(model, self._kernels)
        except guard.UnsupportedError as reason:
            if self._name not in patch.swapped:
                patch.left[self._name] = str(reason)
            return str(reason)
        patch.left.pop(self._name, None)
        patch.swapped[self._name] = decoder.kernels.names
        return decoder

    def _inspect(self, decoder: Decoder | str, model: Any) -> tuple[Decoder, Inspected] | str:
        if isinstance(decoder, str):
            return decoder
        if isinstance(seen := decoder.inspect(model), str):
            return seen
        if decoder not in (probed := self._probed):
            probed = self._probed = {decoder: probe.mismatch(decoder, seen.view)}
        return probed[decoder] or (decoder, seen)


def _layout(model: Any) -> list[object]:
    """What decides whether a decoder can be built, and with which kernels."""
    return [
        (
            type(module),
            guard.watchers(module),
            adapters.objection(module),
            [(p.shape, p.dtype, p.device) for p in module._parameters.values() if p is not None],
        )
        for module in model.modules()
    ]
