"""Lends the tokens of transformers' cache to a session, and takes them back."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from ...engine import Snapshot
from ...engine.session import Session
from ...state.padding import Padding
from .. import guard
from ..context import OTHER_DTYPE, adapter

_UPDATES = ("update", "update_conv_state", "update_recurrent_state")
_METHODS = (*_UPDATES, "get_seq_length", "get_mask_sizes")


def is_passed_in(cache: Any) -> bool:
    return getattr(cache, "_is_user_defined", False)


def foreign_code(model: Snapshot, cache: Any) -> str | None:
    """Why its code may do more than keep tokens."""
    if guard.class_name(cache) != "DynamicCache" or cache.offloading:
        return "it does not use a DynamicCache on the model's device"
    # Layers of one class are alike, but for a method that is set on one of them.
    kinds = {(own, type(layer)): layer for own, layer in _layers(model, cache)}
    for (own, kind), layer in kinds.items():
        if guard.class_name(layer) not in own.LAYERS:
            return f"its cache has a {kind.__name__} that its config does not call for"
    changed = (layer for layer in cache.layers if not vars(layer).keys().isdisjoint(_METHODS))
    for owner in (cache, *kinds.values(), *changed):
        if name := guard.replaced_method(owner, *(n for n in _METHODS if hasattr(owner, n))):
            return f"its cache's {name} was replaced"
    return None


def fallback_reason(model: Snapshot, cache: Any, rows: int) -> str | None:
    """Why the step cannot go on from what it holds."""
    if model.dtype != model.like.dtype:
        return OTHER_DTYPE
    if not model.mixers[-1][1].layer_idx < len(cache.layers) <= len(model.decoder.layers):
        return "its cache does not have a layer for each of the model's"
    length = int(cache.get_seq_length())
    for (own, layer), (mixer, _, settings) in zip(_layers(model, cache), model.mixers, strict=True):
        if reason := own.fallback_reason(layer, mixer, settings, model.like, rows, length):
            return str(reason)
    return None


def limits(model: Snapshot, cache: Any) -> list[int]:
    return [own.limit(layer) for own, layer in _layers(model, cache)]


def load(
    session: Session, model: Snapshot, cache: Any, padding: Padding | None, positions: torch.Tensor
) -> None:
    """Layer by layer, so that the tokens are never held twice."""
    session.start(length := int(cache.get_seq_length()), padding, positions)
    try:
        for index, (own, layer) in enumerate(_layers(model, cache)):
            if index == len(session.states):
                mixer, slots = model.mixers[index][0], min(own.limit(layer), session.capacity)
                session.states.append(mixer.new_state(positions.shape[-2], slots, model.like))
            if length or is_passed_in(cache):
                own.take(layer, length, session.states[index], padding)
    except BaseException:  # most likely there is no memory left
        unload(session, model, cache, length, keep=False)
        raise


def unload(session: Session, model: Snapshot, cache: Any, length: int, keep: bool) -> bool:
    """Give the cache the first `length` tokens. Returns whether the session could `keep` states."""
    pairs = zip(_layers(model, cache) if length else (), session.states, strict=False)
    left = [(own, layer, state) for (own, layer), state in pairs if own.is_empty(layer)]
    kept, padding = session.states if keep else [], session.padding
    del pairs  # so that each state is freed as its layer is filled
    session.states, session.padding = [], None
    try:
        while left:
            left[-1][0].give_back(left[-1][1], length, left[-1][2], padding)
            left.pop()
    except torch.OutOfMemoryError:
        return False
    finally:
        for own, layer, state in left:
            own.give_back(layer, length, state, padding, in_place=True)
    session.states = kept
    return keep


@contextlib.contextmanager
def rolled_back_on_failure(model: Snapshot, cache: Any) -> Iterator[None]:
    """For a forward, which may fail when only some layers have its tokens."""
    count, layers = len(cache.layers), _layers(model, cache) if is_passed_in(cache) else []
    restorers = [own.restorer(layer) for own, layer in layers]
    try:
        yield
    except BaseException:
        del cache.layers[count:]
        for restore in restorers:
            restore()
        raise


def _layers(model: Snapshot, cache: Any) -> list[tuple[Any, Any]]:
    """Each after its mixer's adapter. A cache that was made without a config starts with none."""
    places = ((adapter(mixer.kind, "cache"), module.layer_idx) for mixer, module, _ in model.mixers)
    return [(own, cache.layers[index]) for own, index in places if index < len(cache.layers)]
