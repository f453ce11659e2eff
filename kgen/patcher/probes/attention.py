"""An attention module: what it hands to the cache and the attention function, and then returns."""

import inspect
import sys
from functools import partial
from typing import Any
from unittest import mock

import torch

from .. import attending
from ..kernels import Kernels
from ..plan import Layer
from . import comparison, copies
from .copies import BATCH, HIDDEN, TOKENS
from .norm import require_norm

_NAME = "kgen_probe"
_PASSED_ALONG = ("position_ids", "use_cache")  # some modules keep these for themselves
_POSITIONS = (1, 20_000, 1_000_000)  # a scale on the queries starts far into a text


def require_attention(attention: Any, kernels: Kernels, sizes: Layer) -> None:
    for name in ("q_norm", "k_norm") if sizes.architecture.head_norms else ():
        require_norm(getattr(attention, name), kernels, sizes.architecture)

    def probe() -> None:
        twin, modeling = _copy(attention, sizes), sys.modules[type(attention).__module__]
        mixed = copies.random(BATCH, TOKENS, sizes.heads, sizes.head_dim)
        for gain, training in comparison.TRIALS:
            x, mask = copies.rows(gain), copies.random(BATCH, 1, TOKENS, TOKENS)
            angles = tuple(
                copies.random(2, BATCH, TOKENS, sizes.rotary_dim // 2).repeat(1, 1, 1, 2)
            )
            given = {"attention_mask": mask, "position_ids": torch.tensor([_POSITIONS] * BATCH)}
            theirs, ours = _Recorder(mixed * gain), _Recorder(mixed * gain)
            with theirs.registered(modeling):
                cache = {cache_name(twin): theirs}
                got, _ = copies.in_mode(twin, training)(
                    x, position_embeddings=angles, **cache, **given
                )
            with ours.registered(modeling):
                heads, rope = _heads(twin, sizes, x), partial(_rope, twin, sizes)
                attended, _ = attending.attend(
                    sizes, modeling, twin, heads, rope, angles, ours, given
                )
            _require_same(theirs.seen, ours.seen)
            comparison.require_close("its result", got, twin.o_proj(attended))

    comparison.require(attention, probe, kernels)


def cache_name(module: Any) -> str:
    names = inspect.signature(type(module).forward).parameters
    return next(name for name in attending.CACHE_NAMES if name in names)


class _Recorder:
    """In the place of both the cache and the attention function."""

    def __init__(self, result: torch.Tensor) -> None:
        self._result, self.seen = result, dict[str, Any]()

    def registered(self, modeling: Any) -> Any:
        return mock.patch.dict(
            modeling.ALL_ATTENTION_FUNCTIONS._local_mapping, {_NAME: self._attend}
        )

    def update(self, key: Any, value: Any, layer_idx: int, *_: Any, **__: Any) -> Any:
        self.seen |= {"cached key": key, "cached value": value, "layer_idx": layer_idx}
        return 2 * key, 3 * value

    def _attend(
        self, module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **options: Any
    ) -> Any:
        self.seen |= {"query": query, "key": key, "value": value, "mask": attention_mask}
        self.seen |= {name: each for name, each in options.items() if name not in _PASSED_ALONG}
        return self._result.clone(), None


def _require_same(theirs: dict[str, Any], ours: dict[str, Any]) -> None:
    for name in theirs | ours:
        got, expected = theirs.get(name), ours.get(name)
        if isinstance(expected, torch.Tensor):
            comparison.require_close(f"its {name}", got, expected)
        elif isinstance(got, torch.Tensor) or got != expected:
            raise comparison.MismatchError(f"its {name} differs")


def _copy(attention: Any, sizes: Layer) -> Any:
    """Its heads keep their number and their size, and so its norms do."""
    architecture = sizes.architecture
    widths = zip(architecture.qkv, sizes.rows("qkv"), strict=True)
    children: dict[str, Any] = {name: copies.Linear(HIDDEN, width) for name, width in widths}
    children["o_proj"] = copies.Linear(sizes.heads * sizes.head_dim, HIDDEN)
    for name in ("q_norm", "k_norm") if architecture.head_norms else ():
        children[name] = copies.small(getattr(attention, name))
    return copies.small(attention, children, _attn_implementation=_NAME)


def _heads(attention: Any, sizes: Layer, x: torch.Tensor) -> tuple[torch.Tensor, ...]:
    qkv = torch.cat([getattr(attention, name)(x) for name in sizes.architecture.qkv], -1)
    counts = (sizes.heads, sizes.kv_heads, sizes.kv_heads)
    return tuple(qkv.unflatten(2, (-1, sizes.head_dim)).split_with_sizes(counts, 2))


def _rope(
    attention: Any, sizes: Layer, q: torch.Tensor, k: torch.Tensor, cos: Any, sin: Any
) -> list[torch.Tensor]:
    """What the rope kernel computes."""
    architecture, half, results = sizes.architecture, sizes.rotary_dim // 2, []
    first, second = slice(0, half), slice(half, 2 * half)
    if architecture.rope == "pairs":
        first, second = slice(0, 2 * half, 2), slice(1, 2 * half, 2)
    cos, sin = cos[:, :, None], sin[:, :, None]
    for x, name in ((q, "q_norm"), (k, "k_norm")):
        if architecture.head_norms:
            rows = x.flatten(2) if architecture.norms_span_heads else x
            x = getattr(attention, name)(rows).view(x.shape)
        turned = x.clone()
        turned[..., first] = x[..., first] * cos - x[..., second] * sin
        turned[..., second] = x[..., second] * cos + x[..., first] * sin
        results.append(turned)
    return results
