"""Carries out one job's checks, inside a worker."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from types import ModuleType
from unittest import mock

import torch

from kgen.kit import files, targets
from kgen.kit.buckets import Size, sizes_around
from kgen.kit.compare import MismatchError
from kgen.kit.harness import Case, Promise, Reach
from kgen.kit.tensors import Tensors
from kgen.runtime import cublas, interpreter, loader
from kgen.specs import header
from kgen.verify import blame, cases, compiler, coverage, gluon, launching, reach, repeats
from kgen.verify.contract import Contract
from kgen.verify.job import Job, Reached, Started
from kgen.verify.report import (
    NEEDS_A_GPU,
    NEEDS_KNOWN_TRITON,
    NEEDS_MEMORY,
    NEEDS_RENDERING,
    NEEDS_THOROUGH,
    ONLY_REPEATS,
    THROUGH_CUBLAS,
    Check,
    Resources,
)


@dataclass(frozen=True)
class _Step:
    name: str
    run: Callable[[], Resources | None]
    reach: Reach = Reach.ANYWHERE
    since: int = 1


class _RepeatError(Exception):
    """A check would only repeat code that others came to, so it is left to --thorough."""


def run_checks(job: Job) -> Iterator[Started | Reached | Check]:
    if job.method == "interpreted":
        interpreter.mend()
    yield Started("import")
    try:
        checks = _Compiled(job) if job.method == "compiled" else _Executed(job)
        steps = list(checks.steps())
    except blame.HarnessError:
        raise
    except Exception as error:
        yield job.outcome("import", "failed", blame.described(job.kernel, error))
        return

    if not checks.knows_gluon and job.primary and job.options.only is None:
        yield job.outcome("the Gluon kernels", "not run", NEEDS_KNOWN_TRITON)
    for step in steps:
        if not job.options.selects(step.name):
            continue
        if reason := _out_of_reach(job, step, checks.file_format):
            yield job.outcome(step.name, "not run", reason)
            continue
        yield Started(step.name)
        try:
            outcome = job.outcome(step.name, "passed", *checks.carry_out(step))
        except blame.HarnessError:
            raise
        except _RepeatError:
            outcome = job.outcome(step.name, "not run", ONLY_REPEATS)
        except MismatchError as mismatch:
            outcome = job.outcome(step.name, "failed", str(mismatch))
        except torch.OutOfMemoryError:
            outcome = job.outcome(step.name, "not run", NEEDS_MEMORY)
        except Exception as error:
            outcome = job.outcome(step.name, "failed", blame.described(job.kernel, error))
        if job.method == "gpu":
            torch.cuda.synchronize()  # a faulted GPU raises here, and the worker is replaced
        yield reach.collect(checks.launched)
        yield outcome
        if outcome.status == "failed" and job.options.fail_fast:
            return


def _out_of_reach(job: Job, step: _Step, file_format: int) -> str | None:
    if file_format < step.since:
        return NEEDS_RENDERING
    if job.method == "interpreted" and step.reach > Reach.ANYWHERE:
        return NEEDS_A_GPU
    if step.reach == Reach.THOROUGH and not job.options.thorough:
        return NEEDS_THOROUGH
    return None


class _Checks:
    def __init__(self, job: Job) -> None:
        spec = job.kernel.spec
        self._job, self._module = job, reach.load_marked(job.kernel.path)
        self._limits = loader.bucket_limits(self._module, spec, job.tiles)
        with blame.on_the_harness(job.kernel, "the harness"):
            self._harness = spec.family.harness(spec.parameters)
            self._cases = list(self._harness.cases(self._limits))
        self.knows_gluon: bool = getattr(self._module, "_KNOWS_GLUON", True)
        self.launched: set[str] = set()
        self.file_format = header.format_of(files.read_text(job.kernel.path))
        self._cublas_answers: list[bool] = []
        self._refuses_cublas = False

    def carry_out(self, step: _Step) -> tuple[str, Resources | None]:
        """Its detail and resources. What cuBLAS takes must also be right when it cannot."""
        self._cublas_answers, self._refuses_cublas = [], self._job.method == "compiled"
        resources = step.run()
        if not any(self._cublas_answers):
            return "", resources
        self._cublas_answers, self._refuses_cublas = [], True
        step.run()
        return THROUGH_CUBLAS, resources

    def _watching_cublas(self, module: ModuleType) -> AbstractContextManager[None]:
        return cublas.watched(module, self._cublas_answers, self._refuses_cublas)

    @contextmanager
    def _steered(self, module: ModuleType, as_size: Size | None = None) -> Iterator[set[str]]:
        steered = loader.steered(module, self._job.tiles, as_size)
        with steered, self._watching_cublas(module), reach.watching(module) as launched:
            yield launched
        self.launched |= launched


class _Executed(_Checks):
    """On a GPU or in the interpreter."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._repeats = repeats.Repeats(job, self._module)
        with blame.on_the_harness(job.kernel, "the harness"):
            is_reduced = job.method == "interpreted" and not job.options.thorough
            if is_reduced and (reduced := self._harness.reduced()):
                self._cases = repeats.with_reduced(self._cases, list(reduced.cases(self._limits)))
                self._harness = reduced
            self._promises = list(self._harness.promises())

    def steps(self) -> Iterator[_Step]:
        if self._job.primary and self._job.method == "gpu":
            device = torch.device("cuda", torch.cuda.current_device())
            expect = partial(launching.expect_tiles, self._module, device, self._job.tiles)
            yield _Step("this GPU gets its tiles", expect)
        elif self._job.method == "interpreted" and self._job.tiles == targets.PORTABLE:
            expect = partial(
                launching.expect_tiles, self._module, torch.device("cpu"), self._job.tiles
            )
            yield _Step("the interpreter gets its tiles", expect)
        for case in self._repeats.in_order(self._cases):
            yield _Step(case.name, partial(self._compare, case), case.reach, case.since)
        for promise in self._promises:
            keep = partial(self._keep, promise, self._module)
            yield _Step(promise.name, keep, promise.reach, promise.since)
        for promise in Contract(self._harness, self._limits, self._expect).promises():
            keep = partial(self._keep, replace(promise, everywhere=False))
            yield _Step(promise.name, keep, promise.reach, promise.since)
        if self._job.method == "gpu" and self.knows_gluon:
            yield from self._gluon_steps()

    def _gluon_steps(self) -> Iterator[_Step]:
        for size in gluon.sizes(self._module, self._job.kernel.spec, self._job.tiles):
            for case in gluon.again(self._cases if self._limits else (), size):
                yield _Step(case.name, partial(self._compare, case))
            name = f"{gluon.LAUNCHES:,} calls beside a busy stream"
            yield _Step(name, partial(self._race, size), Reach.THOROUGH)

    def _race(self, size: Size) -> None:
        module, harness = loader.load_file(self._job.kernel.path), self._harness
        case = harness.sample(harness.racing_size or harness.sample_sizes[-1])
        with loader.steered(module, self._job.tiles, size):
            call = case.prepare(module, Tensors("cuda", self._job.options.seed))
            gluon.check_beside_a_busy_stream(call)

    @property
    def _device(self) -> str:
        return "cuda" if self._job.method == "gpu" else "cpu"

    def _expect(self, case: Case, seed: int) -> cases.Expected:
        part = f"on the case {case.name!r}, the reference"
        blamed = blame.on_the_harness(self._job.kernel, part)
        with blame.on_the_harness(self._job.kernel, part):
            expected = cases.expect(case, self._harness.reference(), self._device, seed)
        return replace(expected, others=blamed(expected.others))

    def _compare(self, case: Case) -> None:
        if not self._refuses_cublas and self._repeats.include(case):
            raise _RepeatError
        seed = self._job.options.seed
        expected = self._expect(case, seed)
        with self._steered(self._module, case.as_size) as launched, coverage.noting() as launches:
            # On a GPU the first call goes through Triton and later ones launch directly.
            for _ in range(2 if self._job.method == "gpu" else 1):
                cases.check(case, self._module, expected, self._device, seed)
        self._repeats.note(launches)
        has_run = launched or any(self._cublas_answers)
        if case.everywhere and not has_run and any(t.numel() for t in expected.own.values()):
            raise MismatchError("the results are right, but no kernel was launched")

    def _keep(self, promise: Promise, module: ModuleType | None = None) -> None:
        """Without a module, on a fresh one. Thorough checks trace it, so it gets no marks."""
        if not (promise.everywhere or self._refuses_cublas) and self._repeats.of_other_tiles:
            raise _RepeatError
        tensors, path = Tensors(self._device, self._job.options.seed), self._job.kernel.path
        if promise.reach == Reach.THOROUGH:
            module = loader.load_file(path)
            with loader.steered(module, self._job.tiles), self._watching_cublas(module):
                return promise.check(module, tensors)
        module = module or reach.load_marked(path)
        with self._steered(module):
            promise.check(module, tensors)


class _Compiled(_Checks):
    """For a GPU that is not here. Host code runs, on tensors that hold no values."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._gpu, spec = targets.find(job.architecture), job.kernel.spec
        self._early_pointers = spec.family.early_pointers(spec.parameters)
        self._covered = coverage.Launches()

    def steps(self) -> Iterator[_Step]:
        job = self._job
        target = partial(launching.check_target, self._module, self._gpu, job.tiles)
        yield _Step("this GPU gets its tiles", target)
        for case in self._cases:
            is_due = job.primary and case.compiled and case.reach == Reach.ANYWHERE
            if case.everywhere or is_due:
                yield _Step(case.name, partial(self._compile, case), since=case.since)
        if job.primary or self._gpu == targets.GPUS[0]:  # once for each set of tiles is enough
            if hasattr(self._module, "warmup"):
                yield _Step("nothing compiles after warmup", self._warmup)
            yield _Step("a direct launch runs the right code", self._keys)

    @contextmanager
    def _pretending(self, module: ModuleType, as_size: Size | None = None) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(compiler.pretending(self._gpu))
            stack.enter_context(self._steered(module, as_size))
            count = self._gpu.multiprocessors
            stack.enter_context(
                mock.patch.object(module, "_multiprocessors", lambda _: count, create=True)
            )
            yield

    def _is_worth_compiling(self, case: Case, launches: coverage.Launches) -> bool:
        """Each tile is compiled once, and for the file's own GPUs so is each form of argument."""
        if self._job.options.runs_repeats or not launches.tiles:
            return True
        has_new_tile = case.everywhere and not launches.tiles <= self._covered.tiles
        return has_new_tile or (self._job.primary and not launches.forms <= self._covered.forms)

    def _compile(self, case: Case) -> Resources:
        if self._job.has_stand_in and not self._job.options.runs_repeats:
            raise _RepeatError
        with self._pretending(self._module, case.as_size):
            with compiler.recorded_launches() as compilations, coverage.noting() as launches:
                case.prepare(self._module, Tensors("cpu", fill=False))()
            if not (self._is_worth_compiling(case, launches) or compiler.are_done(compilations)):
                raise _RepeatError
            kernels = {compile() for compile in compilations}
        self._covered.add(launches)
        for kernel in kernels:
            if fault := compiler.fault(kernel, self._gpu, self._early_pointers):
                raise MismatchError(f"{kernel.name} {fault}")
        return Resources.most(map(compiler.resources, kernels))

    def _warmup(self) -> None:
        module = reach.load_marked(self._job.kernel.path)
        sizes = dict.fromkeys([*self._harness.sample_sizes, *sizes_around(self._limits)])
        with self._pretending(module):
            launching.check_warmup(module, map(self._harness.sample, sizes))

    def _keys(self) -> None:
        module = reach.load_marked(self._job.kernel.path)
        due = [c for c in self._cases if c.reach == Reach.ANYWHERE and c.since <= self.file_format]
        if hasattr(module, "_launch"):
            with self._pretending(module):
                launching.check_launch_keys(module, due)
