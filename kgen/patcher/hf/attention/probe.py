"""Probes of attention: what its module computes, and what the model gives to it."""

import inspect
import json
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import torch

from ... import probes
from ...decoder import Scaling
from ...mixers.attention import Attention
from ...probes import BATCH, HIDDEN, TOKENS
from ..guard import CACHE_NAMES
from . import forward

_NAME = "kgen_probe"
_PASSED_ALONG = ("position_ids", "use_cache")  # some modules keep these for themselves
_POSITIONS = (1, 20_000, 1_000_000)  # a scale on the queries starts far into a text


def probe(mixer: Attention, module: Any) -> None:
    """Its heads keep their number and their size, and so its norms do."""
    widths = mixer.widths if len(mixer.qkv) == len(mixer.widths) else [sum(mixer.widths)]
    given = {n: probes.Linear(HIDDEN, width) for n, width in zip(mixer.qkv, widths, strict=True)}

    def mix(twin: Any, x: torch.Tensor, call: forward.Call) -> Any:
        qkv = torch.cat([getattr(twin, name)(x) for name in mixer.qkv], -1)
        return forward.mix(mixer, partial(formula, mixer, twin), twin, qkv, call)[0]

    compare(mixer, module, given, mix, mixer.head_dim)


def compare(mixer: Attention, module: Any, given: Any, mix: Any, value_dim: int) -> None:
    """`given` has small projections of its input, and `mix` does our work up to the last one."""
    norms = {name: probes.small(child) for name, child in module.named_children() if "norm" in name}
    given = norms | given | dict.fromkeys(mixer.dropouts, 0.0) | {"_attn_implementation": _NAME}
    given[mixer.out] = probes.Linear(mixer.counts[0] * value_dim, HIDDEN)
    twin = probes.small(module, **given)
    cache = next(n for n in CACHE_NAMES if n in inspect.signature(type(twin).forward).parameters)
    registry = mixer.modeling.ALL_ATTENTION_FUNCTIONS._local_mapping
    tables = 2 if mixer.is_positioned(module) else 0
    for x, gain in probes.trials(twin):
        angles = probes.random(tables, BATCH, TOKENS, mixer.rotary_dim // 2)
        cos_sin = tuple(angles.repeat(1, 1, 1, mixer.angle_copies))
        others = {"attention_mask": probes.random(BATCH, 1, TOKENS, TOKENS)}
        others["position_ids"] = torch.tensor([_POSITIONS] * BATCH)
        others |= mixer.probe_arguments(twin)
        result = probes.random(BATCH, TOKENS, mixer.counts[0], value_dim) * gain
        theirs, ours = _Recorder(result), _Recorder(result)
        with mock.patch.dict(registry, {_NAME: theirs.attend}):
            positioned = {"position_embeddings": cos_sin} if cos_sin else {}
            got, _ = twin(x, **positioned, **{cache: theirs}, **others)
        with mock.patch.dict(registry, {_NAME: ours.attend}):
            mixed = mix(twin, x, forward.Call(cos_sin, ours, others))
        for name in theirs.seen | ours.seen:
            value, expected = theirs.seen.get(name), ours.seen.get(name)
            if isinstance(expected, torch.Tensor):
                probes.require_close(f"its {name}", value, expected)
            elif isinstance(value, torch.Tensor) or value != expected:
                raise probes.MismatchError(f"its {name} differs")
        probes.require_close("its result", got, forward.output(mixer, twin, mixed))


def probe_call(mixer: Attention, module: Any, given: Any, rotary: Callable[..., Any]) -> None:
    """`given` is what its layer got, and `rotary` gives a layer type's cos and sin."""
    settings, mask = mixer.settings(module), given["attention_mask"][0, 0] == 0
    visible = torch.ones_like(mask).tril().triu(1 - (settings.window or len(mask)))
    if not torch.equal(mask, visible):
        raise probes.MismatchError("its attention mask differs")
    if (given.get("position_embeddings") is not None) != mixer.is_positioned(module):
        raise probes.MismatchError("whether it is given cos and sin differs")
    if (layer_type := settings.positions.layer_type) is not None:  # type: ignore[attr-defined]
        expected = rotary(*[layer_type] * bool(layer_type))
        for pair in zip(given["position_embeddings"], expected, strict=True):
            probes.require_close("its rotary embedding", *pair)

    groups, scale, cap = module.num_key_value_groups, mixer.head_dim**-0.5, settings.soft_cap
    heads, sinks = mixer.counts[0], mixer.scoring(module)[:-1]
    q, (k, v) = probes.random(1, heads, 1, 16), probes.random(2, 1, heads // groups, len(mask), 16)
    options = {"scaling": scale, "dropout": 0.0} | ({"softcap": cap} if cap else {})
    got = mixer.modeling.eager_attention_forward(module, q, k, v, None, **options)[0]
    k, v = (each.repeat_interleave(groups, 1) for each in (k, v))
    logits = Scaling(cap=cap or None).apply(q @ k.mT * scale)
    logits = torch.cat([logits, *(each.view(1, -1, 1, 1) for each in sinks)], -1)
    weights = logits.softmax(-1)[..., : len(mask)]
    probes.require_close("its attention", got.transpose(1, 2), weights @ v)


class _Recorder:
    """In the place of both the cache and the attention function."""

    def __init__(self, result: torch.Tensor) -> None:
        self._result, self.seen = result, dict[str, Any]()

    def update(self, key: Any, value: Any, layer_idx: int, *_: Any, **__: Any) -> Any:
        self.seen |= {"cached key": key, "cached value": value, "layer_idx": layer_idx}
        return 2 * key, 3 * value

    def attend(self, _: Any, query: Any, key: Any, value: Any, *mask: Any, **options: Any) -> Any:
        self.seen |= {"query": query, "key": key, "value": value}
        self.seen["mask"] = mask[0] if mask else options.pop("attention_mask")
        self.seen |= {name: each for name, each in options.items() if name not in _PASSED_ALONG}
        return self._result.clone(), None


def formula(mixer: Attention, module: Any, wanted: str, *arguments: Any) -> Any:
    """What the rope kernel computes, or that of a norm."""
    if (entry := json.loads(wanted))["family"] == "rmsnorm":
        return torch.rms_norm(arguments[0], arguments[1].shape, arguments[1], entry["eps"])
    q, k, cos, sin = arguments[:4]
    end, cos, sin, results = mixer.rotary_dim, cos[:, :, None], sin[:, :, None], []
    first, second = slice(0, end // 2), slice(end // 2, end)
    if mixer.rope == "pairs":
        first, second = slice(0, end, 2), slice(1, end, 2)
    for x, name in zip((q, k), mixer.qk_norms, strict=True):
        if mixer.norms:
            x = getattr(module, name)(x.flatten(2) if mixer.qk_norm == "all" else x).view(x.shape)
        results.append(turned := x.clone())
        turned[..., first] = x[..., first] * cos - x[..., second] * sin
        turned[..., second] = x[..., second] * cos + x[..., first] * sin
    return results
