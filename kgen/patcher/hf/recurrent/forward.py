"""What transformers' recurrent mixers do between their projections, with cache and mask."""

from functools import partial
from typing import Any, NamedTuple

import torch

from ...kernels import Launch
from ...mixers.recurrent import RecurrentMixer
from .. import guard
from . import cache as layers

_OF_PACKED_SEQUENCES = ("cu_seq_lens_q", "seq_idx")
_UPDATES = ("update_conv_state", "update_recurrent_state")


class Call(NamedTuple):
    mask: torch.Tensor | None
    layer: Any  # of the cache, if there is one


def parse(mixer: RecurrentMixer, module: Any, x: torch.Tensor, given: dict[str, Any]) -> Call | str:
    """The arguments that came with the input `x`, or why the kernels cannot take them."""
    mask, cache = given["attention_mask"], next(given[n] for n in guard.CACHE_NAMES if n in given)
    if any(given.get(name) is not None for name in _OF_PACKED_SEQUENCES):
        return "its sequences are packed"
    if x.ndim != 3 or x.shape[2] != mixer.hidden or x.numel() == 0:
        return "its input has the wrong shape"
    if mask is not None and (guard.tensors(x, mask) or mask.shape != x.shape[:2]):
        return "its mask does not fit its input"
    if cache is None:
        return Call(mask, None)
    if type(cache).__name__ != "DynamicCache" or module.layer_idx >= len(cache.layers):
        return f"its cache is a {type(cache).__name__} that was not made for it"
    layer = cache.layers[module.layer_idx]
    if not all(guard.has_stock_method(each, name) for each in (cache, layer) for name in _UPDATES):
        return "the update of its cache was replaced"
    reason = layers.fallback_reason(layer, mixer, None, x, len(x), not layers.is_empty(layer))
    return reason or Call(mask, layer)


def mix(mixer: RecurrentMixer, launch: Launch, module: Any, x: Any, call: Call) -> tuple[Any, None]:
    """From the projections to the input of `out_proj`."""
    (rows, tokens, _), layer, taps = x.shape, call.layer, mixer.taps
    if call.mask is not None:  # on the projections, which have no bias, and not on their input
        x = x.mul_(call.mask[..., None])
    # To the kernel, a past is as many tokens as the convolution has taps.
    past = 0 if layer is None or layers.is_empty(layer) else taps
    inputs = (
        layer.conv_states[0].mT.contiguous() if past else x.new_zeros(rows, taps, mixer.channels)
    )
    states = []
    if shape := mixer.state_shape:
        new = partial(x.new_empty, rows, *shape, dtype=torch.float32)
        states.append(layer.recurrent_states[0].contiguous() if past else new())
    slots = torch.arange(rows, dtype=torch.int32, device=x.device)
    held: tuple[Any, ...] = (x.flatten(0, 1), inputs, *(each[:, None] for each in states), slots)
    held += (torch.full_like(slots, past + tokens),)
    if tokens == 1 and past and call.mask is None:
        y = launch(mixer.kernel, *held, *mixer.weights(module))
    else:
        held += (slots * tokens, torch.full_like(slots, tokens), *mixer.weights(module))
        options = mixer.prefill_options(module, call.mask)
        y = launch(mixer.kernel, *held, **options, entry_point="prefill")
    if layer is not None:
        layers.store(layer, inputs.roll(-(tokens % taps), 1).mT.contiguous(), *states)
        if hasattr(layer, "cumulative_length_linear"):
            layer.cumulative_length_linear.add_(tokens)
    return y.view(rows, tokens, -1), None


def output(mixer: RecurrentMixer, module: Any, mixed: torch.Tensor) -> Any:
    """The rest of the module's forward, without a kernel."""
    return module.out_proj(mixed)
