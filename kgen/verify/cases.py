"""Runs one case on a generated module and on the reference, and compares all that it can see."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from kgen.kit.compare import MismatchError, expect_close, expect_equal, named_leaves
from kgen.kit.harness import Case, Implementation
from kgen.kit.tensors import Guarded, Tensors, distinct

Observed = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Expected:
    own: Observed  # torch at the kernel's dtypes
    truth: Observed | None  # torch in float64, unless the case must match exactly
    # More of each, where right results can differ. They are worked out only for a close call.
    others: Callable[[], tuple[list[Observed], list[Observed]]] = lambda: ([], [])


def expect(case: Case, reference: Implementation, device: str, seed: int) -> Expected:
    def observe(implementation: Implementation, exact: bool) -> Observed:
        tensors = Tensors(device, seed, exact)
        return _observed(case.prepare(implementation, tensors)(), tensors)

    @functools.cache
    def others() -> tuple[list[Observed], list[Observed]]:
        truths = [observe(each, True) for each in getattr(reference, "at_ties", list)()]
        variants = "on_other_grids" if case.tolerance.few_terms else "rounded_otherwise"
        owns = [observe(each, False) for each in getattr(reference, variants, list)()]
        return truths, owns

    truth = None if case.tolerance.exact else observe(reference, True)
    return Expected(observe(reference, False), truth, others)


def check(
    case: Case,
    module: Implementation,
    expected: Expected,
    device: str,
    seed: int,
    tensors: Tensors | None = None,
) -> None:
    """Raise MismatchError unless the module gives what is expected, and touches nothing else."""
    tensors = tensors or Tensors(device, seed)
    with _PoisonedAllocations() as allocations, allocations.reaching_into(module):
        call = case.prepare(module, tensors)
        observed = _observed(call(), tensors)

    for name, made in tensors.made.items():
        if not made.guarded.guards_intact():
            raise MismatchError(f"wrote outside {name}")
        if not made.written:
            after = distinct(made.guarded.tensor)
            if not torch.equal(after, tensors.original(name)):  # NaN needs a closer look
                expect_equal(f"modified input {name}", after, tensors.original(name))
    for guarded in allocations.made:
        if not guarded.guards_intact():
            raise MismatchError(f"wrote outside a new tensor of shape {list(guarded.tensor.shape)}")

    if observed.keys() != expected.own.keys():
        raise MismatchError(f"gave {list(observed)}, not {list(expected.own)}")
    for name, got in observed.items():
        if expected.truth is None:
            expect_equal(name, got, expected.own[name])
            continue
        judged = (name, got, expected.own[name], expected.truth[name], case.tolerance)
        try:
            expect_close(*judged)
        except MismatchError:
            truths, owns = ([each[name] for each in kind] for kind in expected.others())
            expect_close(*judged, truths, owns)


def _observed(results: Any, tensors: Tensors) -> Observed:
    written = {name: made.guarded.tensor for name, made in tensors.made.items() if made.written}
    return named_leaves(results) | written


class _PoisonedAllocations(TorchFunctionMode):
    """Poisons and guards every uninitialized tensor, so that no missing write can go unseen."""

    _ALLOCATORS = (torch.empty, torch.empty_like, torch.empty_strided, torch.Tensor.new_empty)

    def __init__(self) -> None:
        super().__init__()
        self.made: list[Guarded] = []

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        return self._poisoned(result) if func in self._ALLOCATORS else result

    @contextmanager
    def reaching_into(self, module: Implementation) -> Iterator[None]:
        """The mode is off within an operator or a backward pass, so wrap the file's allocator."""
        allocate = getattr(module, "_empty", None)

        def empty(*arguments: Any) -> torch.Tensor:
            result: torch.Tensor = allocate(*arguments)  # type: ignore[misc]
            is_seen = self.made and self.made[-1].tensor is result
            return result if is_seen else self._poisoned(result)

        with mock.patch.object(module, "_empty", empty, create=True):
            yield

    def _poisoned(self, result: torch.Tensor) -> torch.Tensor:
        if result.numel() == 0:
            return result
        self.made.append(Guarded(result.shape, result.dtype, result.device, result.stride(), 0))
        return self.made[-1].tensor
