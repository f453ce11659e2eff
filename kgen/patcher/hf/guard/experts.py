"""The functions for experts, which transformers looks up by the name in a config."""

import sys

from ...errors import UnsupportedError
from .functions import Functions

_NAMES = ("auto", "grouped_mm", "batched_mm")


def add_functions(functions: Functions) -> None:
    home = sys.modules["transformers.integrations.moe"]
    registry = home.ALL_EXPERTS_FUNCTIONS
    for name in (name for name in _NAMES if name in registry):
        stock = f"{name}_experts_forward"
        if registry[name] is not getattr(home, stock):
            raise UnsupportedError(f"the experts' {name} function was replaced")
        functions.registered.append((registry, name, registry[name]))
        functions.add(home, stock)
