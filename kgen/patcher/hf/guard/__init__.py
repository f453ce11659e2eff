"""May this call take a kernel? Only if all about it is known to be safe.

Each test gives the reason why not, or None. All of them can be traced by torch.compile.
"""

# ruff: noqa: F401
from .calls import CACHE_NAMES, autocast_dtype, context, dtypes, require_plain, tensors
from .forwards import (
    IDLE_HOOKS,
    Transparent,
    forward_slot,
    has_stock_forward,
    require_unpatched,
    watchers,
)
from .functions import Functions
from .methods import class_name, has_stock_method, is_function, replaced_method, require_stock
from .modules import Watch, setting
