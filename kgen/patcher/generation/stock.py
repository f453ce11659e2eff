"""Whether the code that the loop stands in for is still transformers' own.

These tests run on every call of `generate`, and hold also for what was replaced before `patch`.
"""

import sys
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F

# Gradient checkpointing leaves this hook on the embedding. It does nothing without gradients.
IDLE_HOOKS = ("make_inputs_require_grads",)
_FLASH = ("flash_attention_forward", "flash_attention_mask")
# They all compute the same attention. Each has its function, and that which makes its mask.
_IMPLEMENTATIONS = {
    "eager": ("eager_attention_forward", "eager_mask"),
    "sdpa": ("sdpa_attention_forward", "sdpa_mask"),
    "flex_attention": ("flex_attention_forward", "flex_attention_mask"),
    "flash_attention_2": _FLASH,
    "flash_attention_3": _FLASH,
    "flash_attention_4": _FLASH,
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
_LOOP_METHODS = ("_prefill", "_has_unfinished_sequences")
_CACHE_METHODS = ("update", "get_seq_length", "get_mask_sizes")
_CACHE_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer")


def is_function(function: Any, name: str, home: str = "transformers.") -> bool:
    """Whether it was defined in `home` under this name. transformers and torch may decorate it."""
    while type(function) is FunctionType:
        module = function.__globals__.get("__name__", "")
        if function.__code__.co_name == name and module.startswith(home):
            return True
        is_decorator = module.startswith(("transformers.", "torch."))
        function = getattr(function, "__wrapped__", None) if is_decorator else None
    return False


def class_name(value: object, *methods: str) -> str | None:
    """The name of its class, if that and these methods are transformers' own."""
    kind = type(value)
    is_stock = kind.__module__.startswith("transformers.") and not _replaced(value, methods)
    return kind.__name__ if is_stock else None


def loop_mismatch(model: Any) -> str | None:
    name = _replaced(model, _LOOP_METHODS)
    return name and f"its {name} was replaced"


def attention_mismatch(modeling: Any, implementation: str) -> str | None:
    """`modeling` is the architecture's module in transformers."""
    if implementation not in _IMPLEMENTATIONS:
        return f"its attention is {implementation}"
    attention, mask = _IMPLEMENTATIONS[implementation]
    eager, masking = modeling.eager_attention_forward, sys.modules["transformers.masking_utils"]
    function = modeling.ALL_ATTENTION_FUNCTIONS.get_interface(implementation, eager)
    home = modeling.__name__ if implementation == "eager" else "transformers.integrations."
    if not is_function(function, attention, home):
        return f"{attention} was replaced"
    if not is_function(masking.ALL_MASK_ATTENTION_FUNCTIONS.get(implementation), mask):
        return f"{mask} was replaced"
    if F.scaled_dot_product_attention is not torch._C._nn.scaled_dot_product_attention:
        return "scaled_dot_product_attention was replaced"
    for module, names in (*_HELPERS.items(), (modeling.__name__, _MODELING_HELPERS)):
        found, package = vars(sys.modules[module]), module.partition(".")[0]
        for name in names:
            if name in found and not is_function(found[name], name, package):
                return f"{name} was replaced"
    return None


def cache_mismatch(cache: Any) -> str | None:
    if class_name(cache) != "DynamicCache" or cache.offloading:
        return "it does not use a DynamicCache on the model's device"
    # Layers of one class are alike, but for a method that is set on one of them.
    layers = list({type(layer): layer for layer in cache.layers}.values())
    for layer in layers:
        if class_name(layer) not in _CACHE_LAYERS:
            return f"its cache has a {type(layer).__name__} that its config does not call for"
    layers += [each for each in cache.layers if not vars(each).keys().isdisjoint(_CACHE_METHODS)]
    for owner in (cache, *layers):
        if name := _replaced(owner, _CACHE_METHODS):
            return f"its cache's {name} was replaced"
    return None


def _replaced(owner: Any, methods: tuple[str, ...]) -> str | None:
    """The first of them that its class or the instance has from elsewhere."""
    for name in methods:
        if name in vars(owner) or not is_function(getattr(type(owner), name, None), name):
            return name
    return None
