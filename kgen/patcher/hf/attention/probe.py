"""Probes of attention: what its module computes, and what the model gives to it."""

import inspect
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
    widths, queries = mixer.widths, mixer.counts[0] * mixer.head_dim
    sizes = zip(mixer.qkv, widths if len(mixer.qkv) > 1 else [sum(widths)], strict=True)
    given: dict[str, Any] = {name: probes.Linear(HIDDEN, width) for name, width in sizes}
    given |= {name: probes.small(getattr(module, name)) for name in mixer.norms}
    given |= dict.fromkeys(mixer.dropouts, 0.0) | {"_attn_implementation": _NAME}
    twin = probes.small(module, **given, o_proj=probes.Linear(queries, HIDDEN))
    cache = next(n for n in CACHE_NAMES if n in inspect.signature(type(twin).forward).parameters)
    registry = mixer.modeling.ALL_ATTENTION_FUNCTIONS._local_mapping
    for x, gain in probes.trials(twin):
        cos_sin = tuple(probes.random(2, BATCH, TOKENS, mixer.rotary_dim // 2).repeat(1, 1, 1, 2))
        others = {"attention_mask": probes.random(BATCH, 1, TOKENS, TOKENS)}
        others["position_ids"] = torch.tensor([_POSITIONS] * BATCH)
        result = probes.random(BATCH, TOKENS, mixer.counts[0], mixer.head_dim) * gain
        theirs, ours = _Recorder(result), _Recorder(result)
        with mock.patch.dict(registry, {_NAME: theirs.attend}):
            got, _ = twin(x, position_embeddings=cos_sin, **{cache: theirs}, **others)
        with mock.patch.dict(registry, {_NAME: ours.attend}):
            qkv, call = [getattr(twin, n)(x) for n in mixer.qkv], (cos_sin, ours, others)
            rope = partial(_rope, mixer, twin)
            mixed, _ = forward.mix(mixer, rope, twin, torch.cat(qkv, -1), forward.Call(*call))
        for name in theirs.seen | ours.seen:
            value, expected = theirs.seen.get(name), ours.seen.get(name)
            if isinstance(expected, torch.Tensor):
                probes.require_close(f"its {name}", value, expected)
            elif isinstance(value, torch.Tensor) or value != expected:
                raise probes.MismatchError(f"its {name} differs")
        probes.require_close("its result", got, forward.output(twin, mixed))


def probe_call(mixer: Attention, module: Any, given: Any, rotary: Callable[..., Any]) -> None:
    """`given` is what its layer got, and `rotary` gives a layer type's cos and sin."""
    settings, mask = mixer.settings(module), given["attention_mask"][0, 0] == 0
    visible = torch.ones_like(mask).tril().triu(1 - (settings.window or len(mask)))
    if not torch.equal(mask, visible):
        raise probes.MismatchError("its attention mask differs")
    if (layer_type := settings.positions.layer_type) is not None:  # type: ignore[attr-defined]
        expected = rotary(*[layer_type] * bool(layer_type))
        for pair in zip(given["position_embeddings"], expected, strict=True):
            probes.require_close("its rotary embedding", *pair)

    groups, scale, cap = module.num_key_value_groups, mixer.head_dim**-0.5, settings.soft_cap
    q, (k, v) = probes.random(1, 2 * groups, 1, 16), probes.random(2, 1, 2, len(mask), 16)
    options = {"scaling": scale, "dropout": 0.0} | ({"softcap": cap} if cap else {})
    got = mixer.modeling.eager_attention_forward(module, q, k, v, None, **options)[0]
    k, v = (each.repeat_interleave(groups, 1) for each in (k, v))
    weights = Scaling(cap=cap or None).apply(q @ k.mT * scale).softmax(-1)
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


def _rope(
    mixer: Attention, module: Any, _: str, q: Any, k: Any, cos: Any, sin: Any, *__: Any
) -> Any:
    """What the rope kernel computes."""
    end, cos, sin, results = mixer.rotary_dim, cos[:, :, None], sin[:, :, None], []
    first, second = slice(0, end // 2), slice(end // 2, end)
    if mixer.rope == "pairs":
        first, second = slice(0, end, 2), slice(1, end, 2)
    for x, name in ((q, "q_norm"), (k, "k_norm")):
        if mixer.norms:
            x = getattr(module, name)(x.flatten(2) if mixer.qk_norm == "all" else x).view(x.shape)
        results.append(turned := x.clone())
        turned[..., first] = x[..., first] * cos - x[..., second] * sin
        turned[..., second] = x[..., second] * cos + x[..., first] * sin
    return results
