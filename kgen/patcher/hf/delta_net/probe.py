"""Probes of a delta net: what its module computes and caches, and what the model gives to it."""

import copy
import inspect
import sys
from functools import partial
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F

from ... import probes
from ...mixers.delta_net import SIZES, GatedDeltaNet
from ...probes import BATCH, HIDDEN
from ..guard.functions import undecorated
from . import forward

_KEY_HEADS, _HEADS, _KEY_DIM, _VALUE_DIM = 2, 4, 3, 5
_KEYS, _VALUES = _KEY_HEADS * _KEY_DIM, _HEADS * _VALUE_DIM
_WIDTHS = {
    "split": (2 * _KEYS + _VALUES, _VALUES, _HEADS, _HEADS),
    "interleaved": (2 * _KEYS + 2 * _VALUES, 2 * _HEADS),
}


def probe(mixer: GatedDeltaNet, module: Any) -> None:
    """A padded prompt, a second turn and a step go through a real cache."""
    mixer, twin = _small(mixer, module)
    caches, launch = sys.modules["transformers.cache_utils"], partial(_formula, mixer, twin)
    for gain in (1.0, 1e-3, 10.0):
        theirs, ours = caches.Cache([caches.LinearAttentionLayer()]), caches.LinearAttentionLayer()
        for tokens in (2, 5, 1):
            x = probes.random(BATCH, tokens, HIDDEN) * gain
            mask = (torch.arange(tokens) >= torch.arange(BATCH)[:, None]) if tokens > 1 else None
            got = _forward_in_torch(type(twin))(twin, x, theirs, mask)
            projected = torch.cat([getattr(twin, name)(x) for name in mixer.projections], -1)
            mixed, _ = forward.mix(mixer, launch, twin, projected, forward.Call(mask, ours))
            probes.require_close("its result", got, forward.output(twin, mixed))
            for name in ("conv_states", "recurrent_states"):
                states = (getattr(each, name)[0].flatten(1) for each in (theirs.layers[0], ours))
                probes.require_close(f"one of its {name}", *states)


def probe_call(mixer: GatedDeltaNet, module: Any, given: Any, rotary: Any) -> None:
    """`given` is what its layer got, for tokens without padding."""
    if given["attention_mask"] is not None and not given["attention_mask"].all():
        raise probes.MismatchError("the mask of its delta net differs")


def _small(mixer: GatedDeltaNet, module: Any) -> tuple[GatedDeltaNet, Any]:
    mixer, channels = copy.copy(mixer), 2 * _KEYS + _VALUES
    mixer.channels, mixer.state_shape = channels, (_HEADS, _KEY_DIM, _VALUE_DIM)
    given: dict[str, Any] = dict(zip(SIZES, (_KEY_HEADS, *mixer.state_shape), strict=False))
    given |= {"key_dim": _KEYS, "value_dim": _VALUES, "conv_dim": channels, "layer_idx": 0}
    for name, width in zip(mixer.projections, _WIDTHS[mixer.layout], strict=True):
        given[name] = probes.Linear(HIDDEN, width, bias=False)
    given["conv1d"] = probes.small(module.conv1d, weight=probes.random(channels, 1, mixer.taps))
    given["norm"] = probes.small(module.norm, weight=probes.random(_VALUE_DIM))
    given |= {"A_log": probes.random(_HEADS) - 1, "dt_bias": probes.random(_HEADS)}
    return mixer, probes.small(module, **given, out_proj=probes.Linear(_VALUES, HIDDEN))


def _forward_in_torch(kind: Any) -> Any:
    """If flash-linear-attention is installed, the forward may call it even on the CPU."""
    function = inspect.unwrap(kind.forward)
    names = dict(function.__globals__)
    for name in names.keys() & {*function.__code__.co_names}:
        names[name] = inspect.unwrap(undecorated(names[name]))
    return FunctionType(function.__code__, names, None, function.__defaults__, function.__closure__)


def _formula(mixer: GatedDeltaNet, module: Any, _: str, x: Any, *given: Any, **__: Any) -> Any:
    """What the kernel computes, for sequences of one length."""
    (ring, states, _slots, lengths), (taps, rate, bias, norm) = given[:4], given[-4:]
    x, results = x.view(len(ring), -1, x.shape[1]), []
    state, past = states[:, 0].double(), int(lengths[0]) - x.shape[1]
    state = state if past else torch.zeros_like(state)
    for token, row in enumerate(x.unbind(1), past):
        q, k, v, z, b, a = _split(mixer, row)
        ring[:, token % mixer.taps] = torch.cat([q, k, v], -1)
        convolved = F.silu((ring.roll(-token - 1, 1) * taps.T).sum(1))
        q, k, v = convolved.split([_KEYS, _KEYS, _VALUES], -1)
        q, k = (each.view(-1, _KEY_HEADS, _KEY_DIM, 1) for each in (q, k))
        q, k = (each * (each.square().sum(2, True) + 1e-6).rsqrt() for each in (q, k))
        q, k = (each.repeat_interleave(_HEADS // _KEY_HEADS, 1) for each in (q, k))
        state = state * (-rate.exp() * F.softplus(a + bias)).exp()[..., None, None]
        error = v.view(-1, _HEADS, 1, _VALUE_DIM) - k.mT @ state
        state = state + k * error * b.sigmoid()[..., None, None]
        y = (q.mT @ state)[:, :, 0] * _KEY_DIM**-0.5
        y = y * (y.square().mean(-1, True) + module.norm.variance_epsilon).rsqrt() * norm
        results.append(y.flatten(1) * F.silu(z))
    states[:, 0] = state
    return torch.stack(results, 1)


def _split(mixer: GatedDeltaNet, row: torch.Tensor) -> list[torch.Tensor]:
    """Into q, k, v, z, b and a."""
    groups = 1 if mixer.layout == "split" else _KEY_HEADS
    found = []
    wide, narrow = row.split([2 * _KEYS + 2 * _VALUES, 2 * _HEADS], -1)
    for part, widths in ((wide, (_KEYS, _KEYS, _VALUES, _VALUES)), (narrow, (_HEADS, _HEADS))):
        pieces = part.unflatten(1, (groups, -1)).split([width // groups for width in widths], -1)
        found += [piece.flatten(1) for piece in pieces]
    return found
