"""Runs a probe once for each kind of part, where nobody notices."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.nn.modules import module as every_module
from torch.utils._python_dispatch import _disable_current_modes

from ..guard import UnsupportedError
from ..kernels import Kernels

# As (gain, training). A clamp shows only on large values, and an eps only on small ones.
TRIALS = ((1.0, False), (1.0, True), (1e-3, False), (100.0, False))
_TOLERANCE = 1e-4  # the copies are float64, but transformers does some steps in float32
_PLAIN_TYPES = (bool, int, float, str, type(None))


class MismatchError(Exception):
    """What differs."""


def require(module: Any, probe: Callable[[], None], kernels: Kernels | None = None) -> None:
    """`kernels` remembers the outcome, for the modules of its patch that are alike."""
    known = {} if kernels is None else kernels.mismatches
    key = (probe.__qualname__, _kind_of(module))
    if key not in known:
        known[key] = _mismatch(probe)
    if known[key] is not None:
        name = type(module).__name__
        raise UnsupportedError(f"{name} does not compute what kgen's kernels do: {known[key]}")


def require_close(what: str, got: Any, expected: torch.Tensor) -> None:
    """Each row is held to its own size."""
    if not isinstance(got, torch.Tensor) or got.shape != expected.shape:
        raise MismatchError(f"{what} has another form")
    errors = (got - expected).norm(dim=-1)
    if not (errors <= _TOLERANCE * expected.norm(dim=-1) + 1e-20).all():
        raise MismatchError(f"{what} differs")


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """With a seed of its own, and without gradients, autocast, modes, global hooks or warnings."""
    with (
        _disable_current_modes(),
        torch._C.DisableTorchFunction(),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        torch.random.fork_rng([]),
        warnings.catch_warnings(action="ignore"),
        without_global_hooks(),
    ):
        torch.default_generator.manual_seed(0)
        yield


def without_global_hooks() -> contextlib.AbstractContextManager[Any]:
    return mock.patch.multiple(every_module, _global_forward_hooks={}, _global_forward_pre_hooks={})


def _mismatch(probe: Callable[[], None]) -> str | None:
    try:
        with unobserved():
            probe()
    except MismatchError as mismatch:
        return str(mismatch)
    except Exception as error:  # such as from a forward that has other arguments by now
        return f"a probe of it raised {type(error).__name__}: {error}"
    return None


def _kind_of(module: Any) -> tuple[Any, ...]:
    """Its classes and their settings. What a layer's index scales would not show in the first."""
    state = vars(module)
    settings = tuple(
        (name, bool(value) if name == "layer_idx" else value)
        for name, value in state.items()
        if type(value) in _PLAIN_TYPES and name != "order_digest"
    )
    act = state.get("act")
    function = (
        getattr(act, "func", getattr(act, "__func__", act)),
        repr(getattr(act, "keywords", 0)),
    )
    children = tuple(_kind_of(child) for child in module._modules.values() if child is not None)
    tensors = (*module._parameters, *module._buffers)
    return type(module), id(state.get("config")), settings, function, tensors, children
