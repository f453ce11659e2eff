"""Tests the verifier by breaking generated files in the ways that kernels really break."""

from dataclasses import dataclass, replace

import pytest
from support import assert_passes_cases, edit

from kgen.kit.compare import MismatchError
from kgen.verify.job import Options, Reached, perform
from kgen.verify.report import Check
from kgen.verify.verifier import plan

SEEDS = range(20)


@dataclass(frozen=True)
class Mutant:
    entry: dict  # of a manifest
    edits: dict[str, str]
    symptom: str  # in the failure, to show that it is the fault that was found and not a typo


def interpreted_failures(kernel, worker, seed=0, thorough=False):
    """What `kgen verify --fail-fast` finds in the interpreter, on a machine without a GPU."""
    lines = frozenset()
    for job in plan(kernel, Options(seed, thorough, fail_fast=True), gpu=None):
        if job.method == "interpreted":
            events = list(worker.stream(perform, replace(job, interpreted_lines=lines)))
            lines = lines.union(*(event.lines for event in events if isinstance(event, Reached)))
            checks = [event for event in events if isinstance(event, Check)]
            assert checks
            yield from (f"{c.name}: {c.detail}" for c in checks if c.status == "failed")


def assert_caught(mutant, write_kernel, worker):
    kernel = write_kernel(**mutant.entry)
    for old, new in mutant.edits.items():
        edit(kernel.path, old, new)
    failure = next(interpreted_failures(kernel, worker), "it passed")
    assert mutant.symptom in failure, failure


def assert_a_case_tells(kernel, device, case, old, new):
    """The file passes that case as it is, and fails it once it is edited."""
    assert_passes_cases(kernel, device, case)
    edit(kernel.path, old, new)
    with pytest.raises(MismatchError):
        assert_passes_cases(kernel, device, case)


def assert_passes_on_every_seed(kernel, worker):
    failures = {
        seed: list(interpreted_failures(kernel, worker, seed, thorough=True)) for seed in SEEDS
    }
    assert {seed: found for seed, found in failures.items() if found} == {}
