"""The methods that a module's call runs, and whether they are its package's own."""

import inspect
from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.nn.modules import module as every_module

from ...errors import UnsupportedError
from ...tracing import untraced

_NOT_PART_OF_A_CALL = ("__init__", "extra_repr", "reset_parameters", "init_")
# Of the hundreds that a whole model of transformers has, those that our loop stands for.
_MODEL_METHODS = (
    "forward",
    "prepare_inputs_for_generation",
    "_sample",
    "_update_model_kwargs_for_generation",
)


def methods_of(kind: type) -> tuple[tuple[str, Any], ...]:
    if hasattr(kind, "base_model_prefix"):
        return tuple((name, getattr(kind, name)) for name in _MODEL_METHODS if hasattr(kind, name))
    owners = kind.__mro__[: kind.__mro__.index(nn.Module)]
    names = {n for owner in owners for n, value in vars(owner).items() if inspect.isfunction(value)}
    called = sorted(n for n in names | {"forward"} if not n.startswith(_NOT_PART_OF_A_CALL))
    return tuple((name, getattr(kind, name)) for name in called)


def require_stock(*modules: nn.Module) -> None:
    """Their classes' code must be their package's own. A replacement can copy all but that."""
    for module in modules:
        for name, method in methods_of(type(module)):
            owner = next(each for each in type(module).__mro__ if name in vars(each))
            if not _is_stock(method, owner, name):
                raise UnsupportedError(f"{owner.__name__}.{name} was replaced")


def _is_stock(method: Any, owner: type, name: str) -> bool:
    """Its package may decorate it, and transformers also lets Hugging Face's `kernels` do so."""
    if not inspect.isfunction(method):
        return False
    if method is every_module._forward_unimplemented:  # a module that only holds weights
        return True
    if name == "_apply_gate" and is_named(method, ("_default_apply_gate",)):  # from a decorator
        return True
    if method.__code__.co_qualname == f"{owner.__qualname__}.{name}":
        return bool(method.__globals__["__name__"] == owner.__module__)
    decorator, package = (
        m.partition(".")[0] for m in (method.__globals__["__name__"], owner.__module__)
    )
    is_trusted = decorator == package or (decorator, package) == ("kernels", "transformers")
    return is_trusted and _is_stock(getattr(method, "__wrapped__", None), owner, name)


def is_named(function: Any, names: Sequence[str]) -> bool:
    is_plain = bool(names) and inspect.isfunction(function)
    return (
        is_plain and function.__name__ in names and function.__module__.startswith("transformers.")
    )


def is_function(function: Any, name: str, homes: str | tuple[str, ...] = "transformers.") -> bool:
    """Whether it was defined there under this name. transformers and torch may decorate it."""
    while inspect.isfunction(function):
        module = function.__globals__.get("__name__", "")
        if function.__code__.co_name == name and module.startswith(homes):
            return True
        is_decorator = module.startswith(("transformers.", "torch."))
        function = getattr(function, "__wrapped__", None) if is_decorator else None
    return False


def replaced_method(owner: Any, *names: str) -> str | None:
    """The first of them that its class or the instance has from elsewhere than transformers."""
    for name in names:
        if name in vars(owner) or not is_function(getattr(type(owner), name, None), name):
            return name
    return None


def class_name(value: object, *methods: str) -> str | None:
    """The name of its class, if that and these methods are transformers' own."""
    is_stock = type(value).__module__.startswith("transformers.")
    return type(value).__name__ if is_stock and not replaced_method(value, *methods) else None


def has_stock_method(owner: Any, name: str) -> bool:
    """For a cache or one of its layers. Unlike `replaced_method`, torch.compile can trace it."""
    return name not in owner.__dict__ and _is_of_the_caches(type(owner), name)


@untraced
def _is_of_the_caches(kind: Any, name: str) -> bool:
    return is_function(getattr(kind, name, None), name, "transformers.cache_utils")
