"""Decides which checks the interpreter leaves to --thorough, since they only repeat others."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from types import ModuleType

from kgen.kit.harness import Case, Reach
from kgen.kit.tensors import Tensors
from kgen.runtime import cublas, loader
from kgen.verify import coverage, reach, valueless
from kgen.verify.job import Job
from kgen.verify.source import Source


class Repeats:
    """What one job's cases have come to so far."""

    def __init__(self, job: Job, module: ModuleType) -> None:
        self._job, self._module = job, module
        self._are_skipped = job.method == "interpreted" and not job.options.runs_repeats
        self._launches, self._lines = coverage.Launches(), set[int]()
        source = Source(job.kernel.path)
        self._kernel_lines = source.statements(with_kernels=True) - source.statements(False)

    def in_order(self, cases: Sequence[Case]) -> Sequence[Case]:
        """After other tiles, the cases that reach every tile show whether the rest are repeats."""
        if self._are_skipped and self._job.interpreted_lines:
            return sorted(cases, key=lambda case: not case.everywhere)
        return cases

    def note(self, launches: coverage.Launches) -> None:
        self._launches.add(launches)
        self._lines |= reach.LINES

    @property
    def of_other_tiles(self) -> bool:
        """Whether these tiles have run only such lines of the kernels as earlier ones ran too."""
        earlier = self._job.interpreted_lines
        return self._are_skipped and bool(earlier) and self._lines & self._kernel_lines <= earlier

    def include(self, case: Case) -> bool:
        """A case that comes to a new tile or a new line of host code is never a repeat."""
        shares_its_code = not case.everywhere and self.of_other_tiles
        if not (shares_its_code or (case.extra and self._are_skipped)):
            return False
        launches = self._dry_run(case)
        if launches is None or not launches.tiles <= self._launches.tiles:
            return False
        if shares_its_code:
            return self._lines | self._job.interpreted_lines >= reach.LINES
        return launches.forms <= self._launches.forms and self._lines >= reach.LINES

    def _dry_run(self, case: Case) -> coverage.Launches | None:
        """Only the host code runs. If that raises, the real call will say what is wrong."""
        steered = loader.steered(self._module, self._job.tiles, case.as_size)
        with suppress(Exception), steered, coverage.noting(dry_run=True) as launches:
            with valueless.skipping_torch(), cublas.watched(self._module, [], refused=True):
                case.prepare(self._module, Tensors("cpu", fill=False))()
            return launches if launches.tiles else None
        return None


def with_reduced(cases: Sequence[Case], reduced: Sequence[Case]) -> list[Case]:
    """The reduced cases go first, and those that they stand for become extras."""
    unchanged = {case.name for case in cases} & {case.name for case in reduced}
    kept = [case for case in cases if case.everywhere or case.name in unchanged]
    smaller = [
        case
        for case in reduced
        if not (case.everywhere or case.extra or case.name in unchanged)
        if case.reach == Reach.ANYWHERE
    ]
    return [*kept, *smaller, *(replace(case, extra=True) for case in cases if case not in kept)]
