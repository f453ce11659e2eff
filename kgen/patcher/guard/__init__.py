"""May this call take a kernel? Only if all about it is known to be safe.

Each test gives the reason why not, or None. All of them can be traced by torch.compile.
"""

from .calls import (
    autocast_dtype,
    context,
    dtypes,
    has_fp8_cores,
    require_plain,
    runs_kernels,
    tensors,
)
from .errors import UnsupportedError
from .forwards import (
    Transparent,
    backward_hooks,
    forward_slot,
    has_stock_forward,
    require_unpatched,
    watchers,
)
from .functions import Functions
from .methods import require_stock
from .modules import Watch, parameter

__all__ = [
    "Functions",
    "Transparent",
    "UnsupportedError",
    "Watch",
    "autocast_dtype",
    "backward_hooks",
    "context",
    "dtypes",
    "forward_slot",
    "has_fp8_cores",
    "has_stock_forward",
    "parameter",
    "require_plain",
    "require_stock",
    "require_unpatched",
    "runs_kernels",
    "tensors",
    "watchers",
]
