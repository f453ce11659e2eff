"""What transformers' attention modules do between their projections, with RoPE as a kernel."""

from typing import Any, NamedTuple

import torch

from ...kernels import Launch
from ...mixers.attention import Attention
from .. import guard

# They need nothing but the new keys and values.
_PLAIN_CACHES = ("DynamicCache", "StaticCache")


class Call(NamedTuple):
    cos_sin: tuple[torch.Tensor, ...]
    cache: Any
    others: dict[str, Any]


def parse(mixer: Attention, module: Any, x: torch.Tensor, given: dict[str, Any]) -> Call | str:
    """The arguments that came with the input `x`, or why the kernels cannot take them."""
    cos_sin = given.pop("position_embeddings", None) or ()
    if not isinstance(cos_sin, tuple) or bool(cos_sin) != mixer.is_positioned(module):
        return "it was called with unusual arguments"
    if reason := guard.tensors(x.detach(), *cos_sin):
        return reason
    cache = next(given.pop(name) for name in guard.CACHE_NAMES if name in given)
    if cache is not None:
        if type(cache).__name__ not in _PLAIN_CACHES:
            return f"its cache is a {type(cache).__name__}"
        for owner in (cache, *cache.layers[module.layer_idx : module.layer_idx + 1]):
            if not guard.has_stock_method(owner, "update"):  # it may read what `mix` leaves out
                return "the update of its cache was replaced"
    shape = (*x.shape[1:2], mixer.rotary_dim // 2 * mixer.angle_copies)
    fits = all(t.shape[1:] == shape and t.dtype in (x.dtype, torch.float32) for t in cos_sin)
    if x.ndim != 3 or x.shape[2] != mixer.hidden or not fits:
        return "its input has the wrong shape"
    return Call(cos_sin, cache, given)


def mix(mixer: Attention, launch: Launch, module: Any, qkv: Any, call: Call) -> tuple[Any, Any]:
    """From the projections, joined or as heads, to the input of `o_proj` and any weights."""
    q, k, v = qkv if isinstance(qkv, tuple) else mixer.heads(qkv)
    if v.requires_grad and not mixer.norms:  # attention saves v, and a view would keep q and k too
        v = v.contiguous()
    heads = mixer.prepared(launch, module, (q, k, v), *angles(mixer, q, call))
    q, k, v = (each.transpose(1, 2) for each in heads)
    heads = mixer.cached(module, (q, k, v), call.cache, call.others)
    y, weights = attend(mixer, module, heads, call)
    return torch.flatten(mixer.gated(y, qkv), 2), weights


def angles(mixer: Attention, like: torch.Tensor, call: Call) -> list[torch.Tensor]:
    """cos and sin, as the kernel takes them."""
    halves = (each.narrow(2, 0, mixer.rotary_dim // 2) for each in call.cos_sin)
    found = [each if each.dtype == like.dtype else each.float() for each in halves]
    return [each if len(each) == len(like) else each.expand(len(like), -1, -1) for each in found]


def attend(mixer: Attention, module: Any, heads: Any, call: Call) -> Any:
    """With the function that the model's config names."""
    (q, k, v), config, modeling, others = heads, module.config, mixer.modeling, call.others
    if mixer.query_scales:
        q = q * mixer.query_scales(module, others["position_ids"]).to(q.dtype)
    mask = others.pop("attention_mask")
    if mixer.windows and mixer.names_window:
        others["sliding_window"] = (config if mixer.windows == "all" else module).sliding_window
    if mixer.soft_cap:
        others["softcap"] = getattr(module, mixer.soft_cap)
    function = modeling.ALL_ATTENTION_FUNCTIONS.get_interface(
        config._attn_implementation, modeling.eager_attention_forward
    )
    rate = getattr(module, "attention_dropout", 0.0) if module.training else 0.0
    return function(module, q, k, v, mask, dropout=rate, scaling=module.scaling, **others)


def output(mixer: Attention, module: Any, mixed: torch.Tensor) -> Any:
    """The rest of the module's forward, without a kernel."""
    return getattr(module, mixer.out)(mixed)
