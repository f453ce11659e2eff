"""The kernels that train a decoder. `kgen init --training` writes what `patch` will ask for."""

from ..architectures import Architecture
from ..plan import Entry, Layer

_OF_A_PROLOGUE = ("prologue", "eps", "weight_offset")


def layer_kernels(sizes: Layer) -> dict[str, Entry]:
    kernels = sizes.block_kernels() | {"rope": sizes.rope_kernel()}
    return {role: _differentiable(entry) for role, entry in kernels.items()}


def mlp_kernel(sizes: Layer) -> Entry:
    """The gate and the up projection, for an input that is normalized already."""
    return _differentiable(sizes.block_kernels()["gate_up"], without=_OF_A_PROLOGUE)


def norm_kernel(architecture: Architecture, width: int, eps: float) -> Entry:
    entry = {"family": "rmsnorm", "hidden_size": width, "eps": eps}
    return _differentiable(entry | architecture.norm_parameters)


def loss_kernel(hidden: int, vocabulary: int, divisor: float, cap: float | None) -> Entry:
    sizes = {"hidden_size": hidden, "vocab_size": vocabulary}
    entry = {"family": "linear_cross_entropy", **sizes, "chunks": "tokens"}
    scale = {} if divisor == 1 else {"logit_scale": 1 / divisor}
    return entry | scale | ({"softcap": cap} if cap else {})


def _differentiable(entry: Entry, without: tuple[str, ...] = ()) -> Entry:
    """No batch in training is so small that it needs the kernel for few rows."""
    kept = {key: value for key, value in entry.items() if key not in ("early_loads", *without)}
    return kept | {"backward": True}
