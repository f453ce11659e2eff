"""Does this transformers compute what the kernels do? A vendored folder may be years older.

Each kind of part runs once, as a small copy with random weights on the CPU, beside the kernel's
formula in torch. No kernel runs, and the model is only read. A mismatch raises UnsupportedError.
"""

from .attention import require_attention
from .layer import require_layer, require_residuals
from .loss import require_loss
from .mlp import require_experts, require_mlp
from .norm import require_norm

__all__ = [
    "require_attention",
    "require_experts",
    "require_layer",
    "require_loss",
    "require_mlp",
    "require_norm",
    "require_residuals",
]
