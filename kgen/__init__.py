"""kgen renders, verifies and tunes standalone Triton kernels."""

import importlib
from typing import TYPE_CHECKING, Any

from kgen.errors import KgenError

if TYPE_CHECKING:
    from kgen.just_in_time import jit
    from kgen.patching import Patch, patch

__version__ = "0.1.0"
__all__ = ["KgenError", "Patch", "jit", "patch"]

# Imported on first use, since the command line needs neither and `patch` needs torch.
_HOMES = {"jit": "kgen.just_in_time", "patch": "kgen.patching", "Patch": "kgen.patching"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'kgen' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
    return globals()[name]
