"""Sees through peft's LoRA layers, each of which calls a base layer."""

from typing import Any

from ...errors import UnsupportedError
from .. import guard

# Gradient checkpointing leaves this hook on the embedding. It does nothing without gradients.
IDLE_HOOKS = ("make_inputs_require_grads",)
_HOME = "peft.tuners.lora.layer"
_LAYERS = ("Linear", "Embedding", "ParamWrapper")
# Merging folds all that these do into the base layer's weight.
_VARIANTS = ("DoraLinearVariant", "DoraEmbeddingVariant")


def base_view(module: Any, with_adapter: Any, *paths: str) -> Any:
    """The module with each base layer in the place of its LoRA layer, or else UnsupportedError.

    It looks only below `paths`, if there are any. The view shares all weights, and is to be read
    but not called. `with_adapter` gives it a live LoRA layer's base layer, if kernels serve those.
    """
    while _is_of_peft(module):
        is_live = not (reason := fallback_reason(module)) and state(module)[0]
        if reason or (is_live and not with_adapter):
            raise UnsupportedError(reason or "its adapter is not merged, and has no kernels here")
        module = with_adapter(module) if is_live else module._modules["base_layer"]
    children, views = module._modules, {}
    below = {first: rest for first, _, rest in (path.partition(".") for path in paths if path)}
    for name in below or children:
        if (child := children.get(name)) is None or not child._modules:
            continue
        if (view := base_view(child, with_adapter, below.get(name, ""))) is not child:
            views[name] = view
    return with_children(module, children | views) if views else module


def fallback_reason(module: Any) -> str | None:
    """Why a module of peft's may do more than LoRA does. None for any other module."""
    if not _is_of_peft(module):
        return None
    kind = type(module)
    if kind.__module__ != _HOME or kind.__name__ not in _LAYERS:
        return f"it has a {kind.__module__}.{kind.__name__}, which is no plain LoRA layer"
    if not _is_stock(kind.forward, f"{kind.__name__}.forward"):
        return f"peft's {kind.__name__}.forward was replaced"
    check = getattr(getattr(module, "_check_forward_args", None), "__func__", None)
    if not _is_stock(check, *(f"{n}._check_forward_args" for n in ("LoraLayer", kind.__name__))):
        return "peft's _check_forward_args was replaced"
    if module.disable_adapters and module.merged:  # its forward then unmerges it
        return "its adapters are disabled while they are merged"
    for variant in map(type, getattr(module, "lora_variant", {}).values()):
        if variant.__name__ not in _VARIANTS or not variant.__module__.startswith("peft."):
            return f"its adapter has a {variant.__name__}"
    return guard.watchers(module, IDLE_HOOKS)  # `adapter_names` arrives through a hook


def state(module: Any) -> Any:
    """The adapters that a LoRA layer's forward would add, and the scale of each that it has."""
    if type(module).__module__ != _HOME or not hasattr(module, "scaling"):
        return None
    active = () if module.merged or module.disable_adapters else module.active_adapters
    return [name for name in active if name in module.scaling], dict(module.scaling)


def _is_of_peft(module: Any) -> bool:
    return type(module).__module__.startswith("peft.")


def _is_stock(function: Any, *names: str) -> bool:
    """A replacement can copy a function's name and module, but not those of its code."""
    is_named = hasattr(function, "__code__") and function.__code__.co_qualname in names
    return is_named and function.__globals__.get("__name__") == _HOME


def with_children(module: Any, children: dict[str, Any]) -> Any:
    twin = object.__new__(type(module))
    state, slot = vars(twin), guard.forward_slot(module)
    state.update(vars(module), _modules=children)
    if slot in state and guard.has_stock_forward(module):
        state[slot] = guard.Transparent()  # bound to another module, it would look foreign
    return twin
