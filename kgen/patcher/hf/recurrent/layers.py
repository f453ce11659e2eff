"""Keeps the swaps of single modules out of hybrid layers.

A call that such a layer declines is bound by the host, and they would make it slower. Packed
weights and experts still gain, since torch's code for those is slower yet.
"""

from ...hybrid import HybridLayer
from ..walk import Walk


def swap_all(walk: Walk) -> None:
    for layer in () if walk.training else walk.names:
        if isinstance(walk.context.part_of(layer), HybridLayer):
            names = ("scheme", "experts", "has_gate")
            gaining = (m for m in layer.modules() if any(hasattr(m, name) for name in names))
            walk.taken.update({*layer.modules()} - {*gaining})
