"""The pair modules of Boltz, OpenFold, OpenFold3, Protenix, ESMFold and their like."""

import contextlib
from functools import partial
from typing import Any

from ..errors import UnsupportedError
from ..hf import fsdp
from ..hf.context import Context
from ..hf.swap import Swap
from ..hf.walk import Walk
from . import layer
from .attention import Attention
from .module import LookalikeError
from .multiplication import Multiplication
from .transition import Transition


def swap_all(walk: Walk) -> None:
    """A layer's modules keep their own kernels, for the calls that the whole layer declines."""
    for module in walk.pending(type(None)):
        walk.swap(module, partial(_swap_for, walk))
    for module in () if walk.training else walk.pending(type(None)):
        walk.swap(module, lambda module, _: layer.swap_for(module, walk.swaps))


def _swap_for(walk: Walk, module: Any, context: Context) -> Swap | None:
    """A protein model's linear layers are small and mostly float32, where cuBLAS is the better bet.

    So the walk is told when it has met a true triangle module.
    """
    module = fsdp.unwrapped(module) if walk.training else module
    for kind in (Multiplication, Attention):
        if kind.has_its_shapes(module):
            try:
                swap = kind(module, context.kernels, walk.training)
            except UnsupportedError as reason:
                walk.has_triangles |= not isinstance(reason, LookalikeError)
                raise
            walk.has_triangles = True
            return swap
    if Transition.has_its_shapes(module):
        with contextlib.suppress(LookalikeError):  # so has many another model's MLP
            return Transition(module, context.kernels, walk.training)
    return None
