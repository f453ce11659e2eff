"""Whether the kernels of `generate` attend as transformers would. It is asked for each call."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from ...mixers import Settings
from ...mixers.attention import Attention
from ..guard import is_function

# They all compute the same attention. Each has its function, and that which makes its mask.
_IMPLEMENTATIONS = {
    "eager": ("eager_attention_forward", "eager_mask"),
    "sdpa": ("sdpa_attention_forward", "sdpa_mask"),
    "flex_attention": ("flex_attention_forward", "flex_attention_mask"),
    **{f"flash_attention_{n}": ("flash_attention_forward", "flash_attention_mask") for n in "234"},
}
_MODELING_HELPERS = ("repeat_kv", "create_causal_mask", "create_sliding_window_causal_mask")
_HELPERS = {
    "transformers.integrations.sdpa_attention": ("repeat_kv",),
    "transformers.integrations.flash_attention": ("_flash_attention_forward",),
    "transformers.masking_utils": (
        *("and_masks", "causal_mask_function", "padding_mask_function", "prepare_padding_mask"),
        *("sdpa_mask", "sliding_window_causal_mask_function", "sliding_window_overlay"),
    ),
    "torch.nn.functional": ("softmax",),
}


def fallback_reason(layers: Sequence[tuple[Attention, Any, Settings]]) -> str | None:
    """The attention functions obey some attributes of the module, and the masks the config."""
    config = layers[0][1].config
    if reason := replaced_function(layers[0][0].modeling, name := config._attn_implementation):
        return reason
    is_causal = getattr(config, "is_causal", True) and all(m.is_causal for _, m, _ in layers)
    if not is_causal or getattr(config, "use_bidirectional_attention", None) in (True, "all"):
        return "its attention is not causal"
    for mixer, module, settings in layers:
        if module.training and getattr(module, "attention_dropout", 0):
            return "dropout is on"
        if module.num_key_value_groups * mixer.counts[2] != mixer.counts[0]:
            return "num_key_value_groups was changed"
        window = vars(module).get("sliding_window", settings.window) or 0
        if "flash" in name and mixer.windows == "layer_types" and window != settings.window:
            return "sliding_window was changed"
    return None


def replaced_function(modeling: Any, implementation: str) -> str | None:
    """`modeling` is the Python module of the architecture."""
    if implementation not in _IMPLEMENTATIONS:
        return f"its attention is {implementation}"
    attention, mask = _IMPLEMENTATIONS[implementation]
    eager, masking = modeling.eager_attention_forward, sys.modules["transformers.masking_utils"]
    function = modeling.ALL_ATTENTION_FUNCTIONS.get_interface(implementation, eager)
    homes = (modeling.__name__, "transformers.")
    if not is_function(function, attention, homes):
        return f"{attention} was replaced"
    if not is_function(masking.ALL_MASK_ATTENTION_FUNCTIONS.get(implementation), mask):
        return f"{mask} was replaced"
    if F.scaled_dot_product_attention is not torch._C._nn.scaled_dot_product_attention:
        return "scaled_dot_product_attention was replaced"
    for module, names in (*_HELPERS.items(), (modeling.__name__, _MODELING_HELPERS)):
        found = vars(sys.modules[module])
        for name in names:
            if name in found and not is_function(found[name], name, (module, "transformers.")):
                return f"{name} was replaced"
    return None
