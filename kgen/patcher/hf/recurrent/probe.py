"""Probes of a recurrent mixer: what its module computes and caches, and what it is given."""

import inspect
import sys
from functools import partial
from types import FunctionType
from typing import Any

import torch

from ... import probes
from ...mixers.recurrent import RecurrentMixer
from ...probes import BATCH, HIDDEN
from ..guard.functions import undecorated
from . import forward


def probe(mixer: RecurrentMixer, module: Any) -> None:
    """A padded prompt, a second turn and a step go through a real cache."""
    mixer, twin = mixer.small(module)
    caches, launch = sys.modules["transformers.cache_utils"], partial(_formula, mixer, twin)
    for gain in (1.0, 1e-3, 10.0):
        theirs, ours = caches.Cache([caches.LinearAttentionLayer()]), caches.LinearAttentionLayer()
        for tokens in (2, 5, 1):
            x = probes.random(BATCH, tokens, HIDDEN) * gain
            mask = (torch.arange(tokens) >= torch.arange(BATCH)[:, None]) if tokens > 1 else None
            got = _in_torch(type(twin).forward)(twin, x, theirs, mask)
            projected = torch.cat([getattr(twin, name)(x) for name in mixer.projections], -1)
            mixed, _ = forward.mix(mixer, launch, twin, projected, forward.Call(mask, ours))
            probes.require_close("its result", got, forward.output(mixer, twin, mixed))
            for name in ("conv_states", "recurrent_states")[: 1 + bool(mixer.state_shape)]:
                states = (getattr(each, name)[0].flatten(1) for each in (theirs.layers[0], ours))
                probes.require_close(f"one of its {name}", *states)


def probe_call(mixer: RecurrentMixer, module: Any, given: Any, rotary: Any) -> None:
    """`given` is what its layer got, for tokens without padding."""
    if given["attention_mask"] is not None and not given["attention_mask"].all():
        raise probes.MismatchError("the mask of its convolution differs")


def _in_torch(function: Any) -> Any:
    """Where other packages' kernels are installed, it may call those even on the CPU."""
    function = inspect.unwrap(undecorated(function))
    names = dict(function.__globals__)
    for name in names.keys() & {*function.__code__.co_names}:
        found = inspect.unwrap(undecorated(names[name]))
        is_own = isinstance(found, FunctionType) and found.__globals__ is function.__globals__
        names[name] = _in_torch(found) if is_own else found
    twin = FunctionType(function.__code__, names, None, function.__defaults__, function.__closure__)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def _formula(
    mixer: RecurrentMixer, module: Any, _: str, x: Any, *given: Any, **options: Any
) -> Any:
    """What the kernel computes, for sequences of one length."""
    ring, states = given[0], given[1] if mixer.state_shape else torch.zeros(1, 1)
    x, taps, results = x.view(len(ring), -1, x.shape[1]), mixer.weights(module)[0], []
    past, mask = int(given[2 + bool(mixer.state_shape)][0]) - x.shape[1], options.pop("mask", None)
    state = states[:, 0].double() if past else torch.zeros_like(states[:, 0]).double()

    def convolve(token: int, inputs: torch.Tensor) -> Any:
        ring[:, token % mixer.taps] = inputs
        return (ring.roll(-token - 1, 1) * taps.T).sum(1)

    for token, row in enumerate(x.unbind(1), past):
        options |= {} if mask is None else {"mask": mask.view(len(ring), -1, 1)[:, token - past]}
        y, state = mixer.formula(module, row, partial(convolve, token), state, **options)
        results.append(y)
    states[:, 0] = state
    return torch.stack(results, 1)
