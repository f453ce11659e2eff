"""Probes of latent attention."""

import copy
from functools import partial
from typing import Any

from ... import probes
from ...mixers.latent_attention import LatentAttention
from ...probes import HIDDEN
from ..attention.probe import compare, formula, probe_call
from . import forward

__all__ = ["probe", "probe_call"]

_HEADS = 2


def probe(mixer: LatentAttention, module: Any) -> None:
    """It has fewer heads, which keep their sizes."""
    mixer, queries = copy.copy(mixer), _HEADS * mixer.head_dim
    mixer.counts, mixer.up = (_HEADS, 1, _HEADS), lambda _, twin, x: twin.kv_b_proj(x)  # type: ignore[method-assign, assignment]
    given: dict[str, Any] = {"num_heads": _HEADS}
    given[mixer.inputs[0]] = probes.Linear(HIDDEN, module.q_lora_rank or queries)
    given[mixer.inputs[1]] = probes.Linear(HIDDEN, mixer.cached_per_token)
    given["kv_b_proj"] = probes.Linear(mixer.rank, _HEADS * (mixer.nope_dim + mixer.value_dim))
    if module.q_lora_rank:
        given["q_b_proj"] = probes.Linear(module.q_lora_rank, queries)

    def mix(twin: Any, x: Any, call: Any) -> Any:
        q, kv = (getattr(twin, name)(x) for name in mixer.inputs)
        q = twin.q_b_proj(twin.q_a_layernorm(q)) if twin.q_lora_rank else q
        return forward.mix(mixer, partial(formula, mixer, twin), twin, (q, kv), call)[0]

    compare(mixer, module, given, mix, mixer.value_dim)
