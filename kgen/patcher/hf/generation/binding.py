"""Binds a decoder to a model for `generate`, and again if the model's modules change."""

from collections import defaultdict
from typing import Any

import torch

from ...decoder import Decoder
from ...engine import Snapshot
from ...errors import UnsupportedError
from ...linear import sharded
from ...report import Patch
from .. import guard
from ..context import Context, adapter, checked_tensors
from ..layers import require_recent_transformers
from . import mixed_precision, probe

# What transformers puts on a sharded module. The step does their work itself.
_TP_WRAPPERS = ("tp_forward", "tp_forward_pre_hook")


class BoundModel:
    """It holds no module, so copies of a model can share it."""

    def __init__(self, model: Any, context: Context) -> None:
        require_recent_transformers()
        # An adapter elsewhere, as on a vision tower, has no part in a step.
        self._paths = (context.part_of(model).backbone, "lm_head")
        adapters = self._adapters = context.adapters
        view = adapters.base_view(model, *self._paths) if adapters else model
        binder = context.binder(view)
        self.decoder, self.binding = binder.bind(Decoder), binder.binding
        self._adapted = adapters and adapters.adapted(view)
        weights, others = self.binding.tensors(view)
        context.require_plain(weights + others)
        uses = self.binding.kernels | self.binding.loop_kernels
        dtype = mixed_precision.computing_dtype(model, weights[0])
        dtype = weights[0].dtype if isinstance(dtype, str) else dtype
        self.kernels = context.kernel_set(uses, dtype)
        wrappers = _TP_WRAPPERS if self.binding.is_sharded else ()
        self.watch = context.watch(view, self.binding, *wrappers, *guard.IDLE_HOOKS)

    def inspect(self, model: Any) -> Snapshot | str:
        """Or why the step would not give what the model's forward gives now."""
        if not (isinstance(found := self._inspect(model, model), str) and self._adapters):
            return found  # so a plain model never pays for a search for adapters
        try:
            view = self._adapters.base_view(model, *self._paths)
        except UnsupportedError as reason:
            return str(reason)
        if view is not model and self._adapters.adapted(view) != self._adapted:
            return "its adapters were changed"
        return found if view is model else self._inspect(model, view)

    def _inspect(self, model: Any, view: Any) -> Snapshot | str:
        if reason := self.watch.change(view):
            return reason
        if name := guard.replaced_method(model, "_prefill", "_has_unfinished_sequences"):
            return f"its {name} was replaced"
        decoder, backbone = self.decoder, view.get_submodule(self.decoder.backbone)
        like, layers = getattr(backbone, decoder.final_norm).weight, list(backbone.layers)
        if isinstance(dtype := mixed_precision.computing_dtype(model, like), str):
            return dtype
        if not len(layers) == backbone.config.num_hidden_layers == len(decoder.layers):
            return "layers were added or removed"
        if getattr(backbone, decoder.embedding).max_norm is not None:
            return "its embedding changes its own weights"
        if any(map(_drops_cache, layers)):
            return "gradient checkpointing drops its cache in training mode"
        with torch.autocast("cuda" if like.is_cuda else "cpu", enabled=False):
            if isinstance(weights := checked_tensors(self.binding, view, like), str):
                return weights
        if isinstance(kernels := self.kernels.found(dtype), str):
            return kernels

        mixers, by_kind = [], defaultdict(list)
        for index, (part, layer) in enumerate(zip(decoder.layers, layers, strict=True)):
            if (module := part.mixer_of(layer)).layer_idx != index:
                return "its layers were reordered"
            own = (part.mixer, module, part.mixer.settings(module))
            by_kind[part.mixer.kind].append(own)
            mixers += [own] * part.has_state
        for kind, alike in by_kind.items():
            if reason := adapter(kind, "loop").fallback_reason(alike):
                return str(reason)
        mesh = sharded.mesh_of(view) if self.binding.is_sharded else None
        group = None if mesh is None else mesh.get_group()
        return Snapshot(decoder, view, kernels, like, dtype, list(weights), mixers, group)


class Rebinder:
    """Merging an adapter or resizing the embeddings calls for a new binding, which this makes."""

    def __init__(self, patch: Patch, name: str, model: Any, context: Context) -> None:
        """`name` is that of the model's `generate` in the patch's report."""
        self._name, self._context, self._layout = name, context, _layout(model, context.adapters)
        self.bound = self._bind(patch, model)
        self._probed: dict[Decoder, str | None] = {}

    def inspect(self, patch: Patch, model: Any) -> Snapshot | str:
        found = self._inspect(self.bound, model)
        # Only a call that would fall back pays for this, and each layout is bound only once.
        layout = isinstance(found, str) and _layout(model, self._context.adapters)
        if layout and layout != self._layout:
            self._layout, bound = layout, self._bind(patch, model)
            # The last one that worked may serve a copy, or this model once its adapter is gone.
            if isinstance(self.bound, str) or not isinstance(bound, str):
                self.bound = bound
                return self._inspect(bound, model)
        return found

    def _bind(self, patch: Patch, model: Any) -> BoundModel | str:
        try:
            bound = BoundModel(model, self._context)
        except (UnsupportedError, AttributeError) as reason:  # a part may be for another release
            if self._name not in patch.swapped:
                patch.left[self._name] = str(reason)
            return str(reason)
        patch.left.pop(self._name, None)
        patch.swapped[self._name] = bound.kernels.names
        return bound

    def _inspect(self, bound: BoundModel | str, model: Any) -> Snapshot | str:
        if isinstance(found := bound if isinstance(bound, str) else bound.inspect(model), str):
            return found
        if found.decoder not in (probed := self._probed):
            probed = self._probed = {found.decoder: probe.mismatch(found)}
        return probed[found.decoder] or found


def _layout(model: Any, adapters: Any) -> list[object]:
    """What decides whether a decoder binds, and with which kernels."""
    return [
        (
            (type(module), guard.watchers(module), adapters and adapters.state(module)),
            [_form(p) for p in module._parameters.values() if p is not None],
        )
        for module in model.modules()
    ]


def _form(weight: torch.Tensor) -> object:
    return weight.shape, weight.dtype, weight.device, guard.autocast_dtype(weight)


def _drops_cache(layer: Any) -> bool:
    """Older releases checkpoint in `__call__`, also without gradients."""
    checkpoints = layer.training and layer.gradient_checkpointing
    return bool(checkpoints and type(layer).__call__ is not torch.nn.Module.__call__)
