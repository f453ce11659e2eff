"""What transformers' latent attention does between its projections."""

from typing import Any

from ...kernels import Launch
from ...mixers.latent_attention import LatentAttention
from ..attention.forward import Call, angles, attend, output, parse

__all__ = ["mix", "output", "parse"]


def mix(mixer: LatentAttention, launch: Launch, module: Any, qkv: Any, call: Call) -> Any:
    """From the projections to the input of `o_proj` and any weights."""
    heads = mixer.prepared(launch, module, qkv, *angles(mixer, qkv[0], call))
    q, *entries = mixer.cached(module, [each.transpose(1, 2) for each in heads], call.cache, {})
    k, v = mixer.expanded(launch, module, *(each.transpose(1, 2) for each in entries))
    y, weights = attend(mixer, module, (q, k.transpose(1, 2), v.transpose(1, 2)), call)
    return y.flatten(2), weights
