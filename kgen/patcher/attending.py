"""What transformers' attention modules do between their projections, with RoPE as a kernel."""

from collections.abc import Callable
from typing import Any

import torch

from .architectures import Architecture
from .plan import Layer
from .tracing import untraced

CACHE_NAMES = ("cache", "past_key_values")  # the second is the older one
# They need nothing but the new keys and values.
_PLAIN_CACHES = ("DynamicCache", "StaticCache")


def objection(sizes: Layer, x: torch.Tensor, angles: Any, cache: Any, index: int) -> str | None:
    """`x` is the attention's input, and `index` is its layer's."""
    if cache is not None:
        if type(cache).__name__ not in _PLAIN_CACHES:
            return f"its cache is a {type(cache).__name__}"
        for owner in (cache, *cache.layers[index : index + 1]):
            if "update" in owner.__dict__ or not _has_stock_update(type(owner)):
                return "the update of its cache was replaced"
    if x.ndim != 3 or x.shape[2] != sizes.hidden or not all(_fits(sizes, a, x) for a in angles):
        return "its input has the wrong shape"
    return None


@untraced
def _has_stock_update(kind: Any) -> bool:
    """Another one may read the arguments that transformers passes along, and `attend` does not."""
    return getattr(kind.update, "__globals__", {}).get("__name__") == "transformers.cache_utils"


def departure_from_config(sizes: Layer, attention: Any) -> str | None:
    """transformers' attention functions obey these attributes of the module that they are given."""
    config = attention.config
    if not attention.is_causal:
        return "its attention is not causal"
    if attention.num_key_value_groups * sizes.kv_heads != sizes.heads:
        return "num_key_value_groups was changed"
    if sizes.architecture.windows == "layer_types" and "flash" in str(config._attn_implementation):
        is_sliding = config.layer_types[attention.layer_idx] == "sliding_attention"
        window = config.sliding_window if is_sliding else None
        if getattr(attention, "sliding_window", window) != window:
            return "sliding_window was changed"
    return None


def _fits(sizes: Layer, angles: torch.Tensor, x: torch.Tensor) -> bool:
    shape = (x.shape[1], sizes.rotary_dim)
    return angles.shape[1:] == shape and angles.dtype in (x.dtype, torch.float32)


def attend(
    sizes: Layer,
    modeling: Any,
    attention: Any,
    heads: tuple[torch.Tensor, ...],
    rope: Callable[..., Any],
    angles: Any,
    cache: Any,
    others: dict[str, Any],
) -> tuple[torch.Tensor, Any]:
    """From q, k and v as `[batch, tokens, heads, head_dim]` to `o_proj`'s input and any weights."""
    architecture, config, (q, k, v) = sizes.architecture, attention.config, heads
    if getattr(attention, "use_rope", True):
        cos, sin = (a.narrow(2, 0, sizes.rotary_dim // 2) for a in angles)  # each is there twice
        if cos.shape[0] != q.shape[0]:
            cos, sin = (a.expand(q.shape[0], -1, -1) for a in (cos, sin))
        q, k = rope(q, k, cos, sin)
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    if architecture.query_scales:
        q = q * query_scales(architecture, modeling, config, others["position_ids"]).to(q.dtype)
    if cache is not None:
        k, v = cache.update(k, v, attention.layer_idx)

    mask = others.pop("attention_mask")
    if architecture.windows and architecture.names_window:
        owner = config if architecture.windows == "all" else attention
        others["sliding_window"] = owner.sliding_window
    if architecture.caps_attention:
        others["softcap"] = attention.attn_logit_softcapping
    function = modeling.ALL_ATTENTION_FUNCTIONS.get_interface(
        config._attn_implementation, modeling.eager_attention_forward
    )
    dropout = attention.attention_dropout if attention.training else 0.0
    mixed, weights = function(
        attention, q, k, v, mask, dropout=dropout, scaling=attention.scaling, **others
    )
    return torch.flatten(mixed, 2), weights


def query_scales(
    architecture: Architecture, modeling: Any, config: Any, position_ids: torch.Tensor
) -> torch.Tensor:
    """As `[batch, 1, tokens, 1]`."""
    scale = getattr(modeling, str(architecture.query_scales))
    keys = ("llama_4_scaling_beta", "original_max_position_embeddings")
    scales: torch.Tensor = scale(position_ids, *(config.rope_parameters.get(key) for key in keys))
    return scales
