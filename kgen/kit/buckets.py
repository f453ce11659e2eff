"""Ranges of a call's size that share a tile, over one axis or several."""

import itertools
import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

# A call's size is one number, or a tuple with one for each of its stage's `axes`. So is a limit.
Size = Any
Limit = int | tuple[int | None, ...] | None


@dataclass(frozen=True)
class Bucket:
    """A range of sizes that share one tile. What "size" counts is the family's choice."""

    limit: Limit  # the largest size in it; None where there is no end
    sizes: tuple[Size, ...]  # those that the tuner times
    cut_from: "Bucket | None" = None  # whose tuning serves this one too, until it has its own

    @classmethod
    def grid(cls, *axes: Mapping[int | None, int]) -> tuple["Bucket", ...]:
        """Buckets over several axes. Each axis maps its limits, rising, to the size to time."""
        cells = itertools.product(*(axis.items() for axis in axes))
        corners = (zip(*cell, strict=True) for cell in cells)
        return tuple(cls(limit, (size,)) for limit, size in corners)


def bounds(limit: Limit) -> tuple[float, ...]:
    """A limit along each axis, with infinity where there is no end."""
    along = limit if isinstance(limit, tuple) else (limit,)
    return tuple(math.inf if end is None else end for end in along)


def sizes_around(limits: Sequence[Limit]) -> list[Size]:
    """Both sides of each limit. Over several axes, every combination of those."""
    along_axes = zip(*map(bounds, limits), strict=True)
    ends = [{int(end) for end in along if end != math.inf} for along in along_axes]
    sides = [sorted({end + step for end in along for step in (0, 1)}) or [1] for along in ends]
    return sides[0] if len(sides) == 1 else list(itertools.product(*sides)) if sides else []


def holds(limit: Limit, other: Limit) -> bool:
    """Whether `other` lies within `limit` along every axis."""
    outer, inner = bounds(limit), bounds(other)
    return len(outer) == len(inner) and all(map(operator.ge, outer, inner))
