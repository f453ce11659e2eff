"""Judges results against the truth, with torch's own error as the yardstick."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

_SHORTEST_ROW = 32  # a row with fewer elements says too little about its own scale


class MismatchError(Exception):
    """A check failed. The message says where."""


@dataclass(frozen=True)
class Tolerance:
    """Bounds on the scaled error, as multiples of torch's own at the same dtype.

    One extra rounding makes the RMS error 1.41 times as large, so the default catches it.
    """

    rms: float = 1.2
    max: float = 3.0
    noise: float = 4 * 2.0**-23  # scaled error allowed on top: float32 sums in another order
    exact: bool = False  # equal values, and no float64 truth
    few_terms: bool = False  # torch's error is then the worst of the reference's `on_other_grids`
    by_matrix: bool = False  # in a result of over three axes, the last two count as one row


EXACT = Tolerance(exact=True)


def named_leaves(results: Any, name: str = "result") -> dict[str, torch.Tensor]:
    """The tensors in any nesting of tuples, lists and dicts, under names like `result[0]`."""
    if isinstance(results, torch.Tensor):
        return {name: results}
    if isinstance(results, Mapping | list | tuple):
        items = results.items() if isinstance(results, Mapping) else enumerate(results)
        nested = (named_leaves(value, f"{name}[{key!r}]") for key, value in items)
        return {path: tensor for part in nested for path, tensor in part.items()}
    return {}


def leaves(results: Any) -> list[torch.Tensor]:
    return list(named_leaves(results).values())


def expect_same_bits(got: Any, expected: Any, what: str) -> None:
    if len(leaves(got)) != len(leaves(expected)):
        raise MismatchError(f"{what}: gave {len(leaves(got))} tensors, not {len(leaves(expected))}")
    for (name, tensor), wanted in zip(named_leaves(got).items(), leaves(expected), strict=True):
        expect_equal(f"{what}: {name}", tensor, wanted)


def expect_equal(name: str, got: torch.Tensor, expected: torch.Tensor) -> None:
    """Equal values, where one NaN equals another and the sign of zero is free."""
    _expect_same_form(name, got, expected)
    _raise_at_first((got != expected) & ~(got.isnan() & expected.isnan()), name, got, expected)


def expect_close(
    name: str,
    got: torch.Tensor,
    own: torch.Tensor,
    truth: torch.Tensor,
    tolerance: Tolerance,
    other_truths: Sequence[torch.Tensor] = (),
    other_owns: Sequence[torch.Tensor] = (),
) -> None:
    """`own` is torch's result at the kernel's dtype, and `truth` its result in float64.

    An element's error is to the nearest of its truths. The yardstick is the worst of torch's own.
    """
    if not own.is_floating_point() or own.numel() == 0:
        return expect_equal(name, got, own)
    _expect_same_form(name, got, own)
    limits = torch.finfo(own.dtype)

    # At the very edge of the dtype's range, rounding may or may not overflow.
    borderline = (truth.abs() / limits.max - 1).abs() < 4 * limits.eps
    finite = own.isfinite() & truth.isfinite() & ~borderline
    same = (got == own) | (got.isnan() & own.isnan())
    _raise_at_first(torch.where(finite, ~got.isfinite(), ~same & ~borderline), name, got, own)

    truth = truth.double().where(finite, 0.0)
    rows = truth.flatten(-2) if tolerance.by_matrix and truth.dim() > 3 else truth
    scale = _scale(rows).reshape(truth.shape).clamp_min(limits.smallest_normal)

    def error_of(result: torch.Tensor) -> torch.Tensor:
        distance = (result.double() - truth).abs()
        for other in other_truths:
            distance = distance.fmin((result.double() - other).abs())
        return distance.where(finite, 0.0).nan_to_num_(0.0, 0.0) / scale

    error, own_errors = error_of(got), [error_of(result) for result in (own, *other_owns)]
    own_max, own_rms = max(e.max().item() for e in own_errors), max(map(_rms, own_errors))

    # A value that lies near a tie may round the other way, however few values there are.
    flip = 2 * limits.eps
    max_bound = max(tolerance.max * own_max, flip) + 4 * tolerance.noise
    rms_bound = math.hypot(tolerance.rms * own_rms, flip / math.sqrt(error.numel()))
    rms_bound += tolerance.noise
    for kind, found, bound in (
        ("max", error.max().item(), max_bound),
        ("RMS", _rms(error), rms_bound),
    ):
        if found > bound:
            worst = _element(int(error.argmax()), name, got, truth)
            raise MismatchError(f"{kind} error {found:.2e} is over {bound:.2e}; worst: {worst}")


def _scale(truth: torch.Tensor) -> torch.Tensor:
    """What each error is measured against: the element's size plus that of its row."""
    overall = _rms(truth)
    if truth.dim() == 0 or truth.shape[-1] < _SHORTEST_ROW:
        return truth.abs() + overall
    rows = truth.square().mean(-1, keepdim=True).sqrt()
    return truth.abs() + rows.where(rows > 0, overall)


def _rms(tensor: torch.Tensor) -> float:
    return tensor.square().mean().sqrt().item()


def _expect_same_form(name: str, got: torch.Tensor, expected: torch.Tensor) -> None:
    found, wanted = (f"{t.dtype} {list(t.shape)} on {t.device}" for t in (got, expected))
    if found != wanted:
        raise MismatchError(f"{name} is {found}, not {wanted}")


def _raise_at_first(
    wrong: torch.Tensor, name: str, got: torch.Tensor, expected: torch.Tensor
) -> None:
    if wrong.any():
        first = _element(int(wrong.flatten().byte().argmax()), name, got, expected)
        raise MismatchError(
            f"{int(wrong.sum())} of {wrong.numel()} elements differ; first: {first}"
        )


def _element(position: int, name: str, got: torch.Tensor, expected: torch.Tensor) -> str:
    index: list[int] = []
    for size in reversed(got.shape):
        position, coordinate = divmod(position, size)
        index.insert(0, coordinate)
    at = tuple(index)
    return f"{name}{index} is {got[at].item():.8g}, not {expected[at].item():.8g}"
