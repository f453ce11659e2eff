"""The checks of Gluon kernels. No interpreter runs those, and their barriers are set by hand."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from types import ModuleType

import torch

from kgen.codegen import tiles
from kgen.kit.buckets import Size
from kgen.kit.compare import MismatchError, leaves
from kgen.kit.harness import Call, Case, Reach
from kgen.kit.targets import Target
from kgen.specs.spec import Spec

LAUNCHES = 10_000
_LARGE = 2**30


def sizes(module: ModuleType, spec: Spec, target: Target) -> list[Size]:
    """For each stage that has a Gluon kernel, a size whose tile takes it."""
    found = set()
    for stage in spec.stages:
        row = getattr(module, tiles.table_name(spec, stage))[target.name]
        buckets = row if isinstance(row, list) else [(math.inf, row)]
        limits = [limit for limit, tile in buckets if getattr(tile, "gluon", False)]
        found |= {_largest(limit) for limit in limits[-1:]}
    return sorted(found)


def _largest(limit: float | tuple[float, ...]) -> Size:
    if isinstance(limit, tuple):
        return tuple(int(min(end, _LARGE)) for end in limit)
    return int(min(limit, _LARGE))


def again(cases: Iterable[Case], size: Size) -> Iterator[Case]:
    """Most cases have too few rows for such a tile, so they are steered to it."""
    for case in cases:
        if case.as_size is None and case.reach == Reach.ANYWHERE:
            yield replace(case, name=f"Gluon: {case.name}", as_size=size)


def check_beside_a_busy_stream(call: Call) -> None:
    """Work of changing lengths takes multiprocessors and memory away, which shifts each race."""
    expected = [_bytes(each).clone() for each in leaves(call())]
    side, load = torch.cuda.Stream(), torch.ones(2**24, device="cuda")
    differing = torch.zeros((), dtype=torch.int64, device="cuda")
    for launch in range(LAUNCHES):
        side.wait_stream(torch.cuda.current_stream())  # so that it does not run ahead
        with torch.cuda.stream(side):
            load[: 2 ** (16 + launch % 9)].sin_()
        pairs = zip(leaves(call()), expected, strict=True)
        differing += torch.stack([(_bytes(got) != first).any() for got, first in pairs]).any()
    side.synchronize()
    if count := int(differing):
        raise MismatchError(f"{count} of {LAUNCHES:,} calls gave other bits than the first")


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous().view(torch.uint8)
