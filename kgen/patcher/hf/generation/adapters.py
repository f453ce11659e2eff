"""Sees through peft's LoRA layers while they are merged, when each only calls its base layer."""

from typing import Any

from ...errors import UnsupportedError
from .. import guard

# Gradient checkpointing leaves this hook on the embedding. It does nothing without gradients.
IDLE_HOOKS = ("make_inputs_require_grads",)
_HOME = "peft.tuners.lora.layer"
_LAYERS = ("Linear", "Embedding", "ParamWrapper")
# Merging folds all that these do into the base layer's weight.
_VARIANTS = ("DoraLinearVariant", "DoraEmbeddingVariant")


def merged_view(module: Any, *paths: str) -> Any:
    """The module with each base layer in the place of its LoRA layer, or else UnsupportedError.

    It looks only below `paths`, if there are any. The view shares all weights, and is to be read
    but not called. A module without adapters is its own view.
    """
    while _is_of_peft(module):
        if reason := fallback_reason(module):
            raise UnsupportedError(reason)
        module = module._modules["base_layer"]
    children, views = module._modules, {}
    below = {first: rest for first, _, rest in (path.partition(".") for path in paths if path)}
    for name in below or children:
        child = children.get(name)
        is_leaf = child is None or not child._modules
        if not is_leaf and (view := merged_view(child, below.get(name, ""))) is not child:
            views[name] = view
    return _with_children(module, children | views) if views else module


def fallback_reason(module: Any) -> str | None:
    """Why a module of peft's may do more than call its base layer. None for any other module."""
    if not _is_of_peft(module):
        return None
    kind = type(module)
    if kind.__module__ != _HOME or kind.__name__ not in _LAYERS:
        return f"it has a {kind.__module__}.{kind.__name__}, which is no plain LoRA layer"
    if not _is_stock(kind.forward, f"{kind.__name__}.forward"):
        return f"peft's {kind.__name__}.forward was replaced"
    check = getattr(getattr(module, "_check_forward_args", None), "__func__", None)
    if not _is_stock(
        check, "LoraLayer._check_forward_args", f"{kind.__name__}._check_forward_args"
    ):
        return "peft's _check_forward_args was replaced"
    if module.disable_adapters:  # its forward then unmerges it
        return "its adapters are disabled"
    if not module.merged:
        return "it has an adapter that is not merged"
    for variant in map(type, getattr(module, "lora_variant", {}).values()):
        if variant.__name__ not in _VARIANTS or not variant.__module__.startswith("peft."):
            return f"its adapter has a {variant.__name__}"
    return guard.watchers(module, IDLE_HOOKS)  # `adapter_names` arrives through a hook


def _is_of_peft(module: Any) -> bool:
    return type(module).__module__.startswith("peft.")


def _is_stock(function: Any, *names: str) -> bool:
    """A replacement can copy a function's name and module, but not those of its code."""
    is_named = hasattr(function, "__code__") and function.__code__.co_qualname in names
    return is_named and function.__globals__.get("__name__") == _HOME


def _with_children(module: Any, children: dict[str, Any]) -> Any:
    twin = object.__new__(type(module))
    state, slot = vars(twin), guard.forward_slot(module)
    state.update(vars(module), _modules=children)
    if slot in state and guard.has_stock_forward(module):
        state[slot] = guard.Transparent()  # bound to another module, it would look foreign
    return twin
