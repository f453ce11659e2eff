"""Moves a recurrent mixer's states between a layer of transformers' cache and our own.

That layer has the last inputs of the convolution as `[batch, channels, taps]`, the oldest first.
"""

from collections.abc import Callable
from typing import Any

import torch

from ...mixers.recurrent import RecurrentMixer
from ...state.recurrent import RecurrentState
from .. import guard

LAYERS = ("LinearAttentionLayer",)
_FLAGS = ("has_previous_state", "is_conv_states_initialized", "is_recurrent_states_initialized")


def fallback_reason(
    layer: Any, mixer: RecurrentMixer, _: Any, like: Any, rows: int, length: int
) -> str | None:
    """Why the kernels cannot go on from this layer, which should have a past if `length` does."""
    if type(layer).__name__ not in LAYERS or layer.number_of_states != 1:
        return f"its cache has a {type(layer).__name__} that its config does not call for"
    if layer.record_past:
        return "its cache records its past"
    if is_empty(layer) != (length == 0):
        return "its cache has the past of only some layers"
    if length == 0:
        return None
    held = [layer.conv_states[0]]
    forms: list[tuple[Any, Any]] = [((rows, mixer.channels, mixer.taps), like.dtype)]
    if mixer.state_shape:
        held.append(layer.recurrent_states[0])
        forms.append(((rows, *mixer.state_shape), torch.float32))
    if [getattr(each, "shape", None) for each in held] != [shape for shape, _ in forms]:
        return "its cache is not in the shape that its layers write"
    is_mixed = [(each.shape, each.dtype) for each in held] != forms
    return "its cache has another dtype" if is_mixed else guard.tensors(like, *held)


def limit(layer: Any) -> int:
    return 0


def is_empty(layer: Any) -> bool:
    return not layer.has_previous_state[0]


def take(layer: Any, length: int, state: RecurrentState, _: Any) -> None:
    """The layer is left empty, which frees its memory. Padding has had its effect already."""
    if length:
        for tap, row in enumerate(state.rows(length, state.taps)):
            state.tensors[0][:, row] = layer.conv_states[0][..., tap]
        for held in state.after(length):
            held.copy_(layer.recurrent_states[0])
        layer.conv_states[0] = layer.recurrent_states[0] = None
        for name in _FLAGS:
            getattr(layer, name)[0] = False


def give_back(
    layer: Any, length: int, state: RecurrentState, _: Any, in_place: bool = False
) -> None:
    """Leave the layer as transformers would have after `length` tokens.

    `in_place` needs no free memory on the GPU: it goes through the host, and gives the state away.
    """
    ring = state.tensors[0]
    source = ring.cpu() if in_place else ring
    inputs = torch.stack([source[:, row] for row in state.rows(length, state.taps)], -1)
    inputs[..., : max(state.taps - length, 0)] = 0  # the ring may have an earlier call's
    if in_place:
        inputs = ring.flatten()[: inputs.numel()].view(inputs.shape).copy_(inputs)
    store(layer, inputs, *(each if in_place else each.clone() for each in state.after(length)))
    if hasattr(layer, "cumulative_length_linear"):
        layer.cumulative_length_linear.fill_(length)


def store(layer: Any, inputs: torch.Tensor, state: torch.Tensor | None = None) -> None:
    """Into a layer that is empty."""
    layer.conv_states[0], layer.recurrent_states[0] = inputs, state
    layer.conv_kernel_size[0], layer.dtype, layer.device = (
        inputs.shape[2],
        inputs.dtype,
        inputs.device,
    )
    for name in _FLAGS[: 2 if state is None else 3]:
        getattr(layer, name)[0] = True


def restorer(layer: Any) -> Callable[[], None]:
    """What puts it back as it is now. A forward writes into its tensors and its dicts."""

    def copied(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: copied(each) for key, each in value.items()}
        return value.clone() if isinstance(value, torch.Tensor) else value

    saved = copied(vars(layer))
    return lambda: vars(layer).update(saved)
