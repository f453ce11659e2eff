"""Moves keys and values between a layer of transformers' cache and our own KV cache."""

from collections.abc import Callable
from typing import Any

import torch

from ...mixers import Settings
from ...mixers.attention import Attention
from ...state.kv_cache import KVCache
from ...state.padding import Padding
from .. import guard

LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer")
_NAMES = ("keys", "values")


def fallback_reason(
    layer: Any, mixer: Attention, settings: Settings, like: Any, rows: int, length: int
) -> str | None:
    """Why the step cannot go on from this layer, which should hold `length` tokens."""
    if layer.is_sliding and not layer.sliding_window == settings.window > 1:
        return "its cache has a sliding window that its config does not call for"
    if getattr(layer, "record_past", False):
        return "its cache records its past"
    shapes = [(rows, mixer.counts[1], _held(layer, length), n) for n in mixer.cache_widths]
    tensors = (layer.keys, layer.values) if length else ()
    if tensors and [getattr(tensor, "shape", None) for tensor in tensors] != shapes:
        return "its cache is not in the shape that its layers write"
    is_mixed = any(tensor.dtype != like.dtype for tensor in tensors)
    return "its cache has another dtype" if is_mixed else guard.tensors(like, *tensors)


def limit(layer: Any) -> int:
    """The most tokens that its state must keep."""
    return int(getattr(layer, "sliding_window", 2**31))


def take(layer: Any, length: int, state: KVCache, padding: Padding | None) -> None:
    """The layer is left empty, which frees its memory."""
    if not layer.is_initialized:  # now, since `give_back` may lack the memory
        layer.lazy_initialization(*state.tensors)
    for name, held in zip(_NAMES, state.tensors, strict=True) if length else ():
        tokens = getattr(layer, name)
        if padding is not None:
            tokens = padding.to_front((layer, name), tokens, wraps=limit(layer) == state.slots)
        pieces = state.last(held, length, tokens.shape[2])
        for piece, new in zip(pieces, tokens.split([p.shape[2] for p in pieces], 2), strict=True):
            piece.copy_(new)
    if length:
        layer.keys = layer.values = held.new_empty(*held.shape[:2], 0, held.shape[3])


def is_empty(layer: Any) -> bool:
    return layer.keys is None or layer.keys.numel() == 0


def give_back(
    layer: Any, length: int, state: KVCache, padding: Padding | None, in_place: bool = False
) -> None:
    """Leave the layer as transformers would have after `length` tokens.

    `in_place` needs no free memory on the GPU: it goes through the host, and gives the state away.
    """
    tensors, count = [], _held(layer, length)
    for name, held in zip(_NAMES, state.tensors, strict=True):
        tokens = torch.cat(state.last(held.cpu() if in_place else held, length, count), 2)
        if padding is not None:
            padding.put_back((layer, name), tokens, length)
        if in_place:
            tokens = held.flatten()[: tokens.numel()].view(tokens.shape).copy_(tokens)
        tensors.append(tokens)
    if not layer.is_initialized:
        layer.lazy_initialization(*tensors)
    if layer.is_sliding:
        layer.cumulative_length = length
    layer.keys, layer.values = tensors


def restorer(layer: Any) -> Callable[[], None]:
    """What puts it back as it is now. One that only grows is cut back, to keep no old tensors."""
    length = 0 if layer.is_sliding else layer.get_seq_length()
    saved = {} if length else dict(vars(layer))
    return lambda: vars(layer).update(saved or {n: vars(layer)[n][:, :, :length] for n in _NAMES})


def _held(layer: Any, length: int) -> int:
    return min(length, limit(layer) - 1)
