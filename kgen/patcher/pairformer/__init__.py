"""The pair modules of Boltz, OpenFold, OpenFold3, Protenix, ESMFold and their like."""

import contextlib

from torch import nn

from ..kernels import Kernels
from ..swap import Swap
from .attention import Attention
from .module import LookalikeError
from .multiplication import Multiplication
from .transition import Transition

__all__ = ["LookalikeError", "is_triangle", "swap_for"]

_TRIANGLES = (Multiplication, Attention)


def is_triangle(module: nn.Module) -> bool:
    """By its shapes alone."""
    return any(kind.has_its_shapes(module) for kind in _TRIANGLES)


def swap_for(module: nn.Module, kernels: Kernels, backward: bool = False) -> Swap | None:
    for kind in _TRIANGLES:
        if kind.has_its_shapes(module):
            return kind(module, kernels, backward)
    if Transition.has_its_shapes(module):
        with contextlib.suppress(LookalikeError):  # so has many another model's MLP
            return Transition(module, kernels, backward)
    return None
