"""Moves keys and values between transformers' cache and ones that a CUDA graph can keep using."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from .. import guard
from .padding import Padding

Pair = tuple[torch.Tensor, torch.Tensor]  # keys and values, [batch, heads, slots, head_dim]
_NAMES = ("keys", "values")


def is_passed_in(cache: Any) -> bool:
    return getattr(cache, "_is_user_defined", False)


def objection(cache: Any, windows: Sequence[int], like: torch.Tensor) -> str | None:
    """Why the step cannot go on from this cache. `like` is a layer's, but empty."""
    length, (batch, heads, _, width), tensors = cache.get_seq_length(), like.shape, []
    if len(cache.layers) != len(windows):
        return "its cache does not have a layer for each of the model's"
    for layer, window in zip(cache.layers, windows, strict=True):
        kind, held = type(layer).__name__, length
        if kind == "DynamicSlidingWindowLayer" and layer.sliding_window == window > 1:
            held = min(length, window - 1)
        elif kind != "DynamicLayer":
            return f"its cache has a {kind} that its config does not call for"
        if getattr(layer, "record_past", False):
            return "its cache records its past"
        for tensor in (layer.keys, layer.values) if length else ():
            if getattr(tensor, "shape", None) != (batch, heads, held, width):
                return "its cache is not in the shape that its layers write"
            tensors.append(tensor)
    is_mixed = any(tensor.dtype != like.dtype for tensor in tensors)
    return "its cache has another dtype" if is_mixed else guard.tensors(like, *tensors)


def rounded(capacity: int) -> int:
    """Up, so that calls of similar lengths can share a graph."""
    return -(-capacity // 1024) * 1024


def slots(cache: Any, capacity: int) -> list[int]:
    """For each layer. One that forgets what has left its window is a ring of that size."""
    return [min(getattr(layer, "sliding_window", capacity), capacity) for layer in cache.layers]


def take(layer: Any, length: int, rings: Pair, padding: Padding | None) -> None:
    """Copy a layer's tokens to where token t is in slot t % slots."""
    for name, ring in zip(_NAMES, rings, strict=True):
        tensor = getattr(layer, name)
        if padding is not None:
            wraps = getattr(layer, "sliding_window", None) == ring.shape[2]
            tensor = padding.to_front((layer, name), tensor, wraps)
        pieces = _pieces(ring, length, tensor.shape[2])
        sources = tensor.split([piece.shape[2] for piece in pieces], 2) if pieces[1:] else [tensor]
        for piece, source in zip(pieces, sources, strict=True):
            piece.copy_(source)


def give_back(
    layer: Any, length: int, rings: Pair, padding: Padding | None, in_place: bool = False
) -> None:
    """Leave the layer as transformers would have after `length` tokens.

    `in_place` needs no free memory on the GPU: it goes through the host, and gives `rings` away.
    """
    is_sliding, tensors = hasattr(layer, "sliding_window"), []
    held = min(length, layer.sliding_window - 1) if is_sliding else length
    for name, ring in zip(_NAMES, rings, strict=True):
        tensor = torch.cat(_pieces(ring.cpu() if in_place else ring, length, held), 2)
        if padding is not None:
            padding.put_back((layer, name), tensor, length)
        if in_place:
            tensor = ring.flatten()[: tensor.numel()].view(tensor.shape).copy_(tensor)
        tensors.append(tensor)
    if not layer.is_initialized:
        layer.lazy_initialization(*rings)
    if is_sliding:
        layer.cumulative_length = length
    layer.keys, layer.values = tensors


@contextlib.contextmanager
def rolled_back_on_failure(cache: Any) -> Iterator[None]:
    """For a forward, which may fail when only some layers have its tokens."""
    if not is_passed_in(cache):
        yield
        return
    # A layer that only grows can be cut back. To keep its old tensors would double the cache.
    saved = [
        (not layer.is_sliding and layer.get_seq_length()) or dict(vars(layer))
        for layer in cache.layers
    ]
    try:
        yield
    except BaseException:
        del cache.layers[len(saved) :]
        for layer, state in zip(cache.layers, saved, strict=True):
            if isinstance(state, dict):
                vars(layer).update(state)
            else:
                layer.keys, layer.values = layer.keys[:, :, :state], layer.values[:, :, :state]
        raise


def _pieces(ring: torch.Tensor, length: int, count: int) -> list[torch.Tensor]:
    """Views of the last `count` tokens, in order."""
    start = (length - count) % ring.shape[2]
    wrapped = start + count - ring.shape[2]
    if wrapped <= 0:
        return [ring.narrow(2, start, count)]
    return [ring[:, :, start:], ring[:, :, :wrapped]]
