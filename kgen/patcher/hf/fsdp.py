"""Sees through the classes and the hooks that FSDP2 gives to modules."""

from typing import Any


def unwrapped(module: Any) -> Any:
    """`fully_shard` gives a module a subclass. This is the same state under its own class."""
    first, *others = type(module).__bases__
    if first.__name__ != "FSDPModule" or not is_of_fsdp(first):
        return module
    twin: Any = object.__new__(others[0])
    object.__setattr__(twin, "__dict__", module.__dict__)
    return twin


def is_of_fsdp(thing: Any) -> bool:
    return str(getattr(thing, "__module__", "")).startswith("torch.distributed.fsdp")
