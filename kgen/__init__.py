"""kgen renders, verifies and tunes standalone Triton kernels."""

import importlib
from typing import TYPE_CHECKING, Any

from kgen.kit.errors import KgenError

if TYPE_CHECKING:
    from kgen.api import Patch, load, patch
    from kgen.runtime.just_in_time import jit

__version__ = "0.3.0"
__all__ = ["KgenError", "Patch", "jit", "load", "patch"]

# Imported on first use, since the command line needs neither and `patch` needs torch.
_HOMES = {"jit": "kgen.runtime.just_in_time"}
_HOMES |= dict.fromkeys(("load", "patch", "Patch"), "kgen.api")


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'kgen' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
    return globals()[name]
