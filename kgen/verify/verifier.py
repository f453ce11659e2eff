"""Plans what can be proved on this machine, and gathers the workers' results into reports."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from kgen.kit.targets import GPUS, PORTABLE
from kgen.runtime import gpu as gpus
from kgen.runtime.gpu import Gpu
from kgen.runtime.worker import DEFAULT_TIMEOUT, Kind, Worker, WorkerDiedError
from kgen.verify import pool
from kgen.verify.job import Job, Options, Reached, Started, perform
from kgen.verify.report import (
    AFTER_A_CRASH,
    NEEDS_A_GPU,
    NEEDS_KNOWN_TRITON,
    ONLY_COMPILED,
    Check,
    Method,
    Report,
)
from kgen.verify.source import Source
from kgen.workspace.project import Kernel

Progress = Callable[[str], None]
_WORKERS: dict[Method, Kind] = {"gpu": "gpu", "interpreted": "interpreter", "compiled": "compiler"}
_MOST_CORES = 4  # by default, since the references of a large file take gigabytes


class Verifier(ExitStack):
    def __init__(
        self, timeout: float = DEFAULT_TIMEOUT, use_gpu: bool = True, cores: int | None = None
    ) -> None:
        super().__init__()
        self._cores = cores or min(len(os.sched_getaffinity(0)), _MOST_CORES)
        self.workers, self.gpu = self.enter_context(pool.Pool(timeout)), None
        if use_gpu:
            with self.workers.worker("gpu") as worker:
                self.gpu = gpus.find(worker)
            if self.gpu is None:  # a worker that finds no GPU is ready to compile
                self.workers.reassign("gpu", "compiler")

    def verify(self, kernel: Kernel, options: Options) -> Report:
        (report,) = self.verify_all([kernel], options)
        return report

    def verify_all(
        self, kernels: Sequence[Kernel], options: Options, progress: Progress = lambda _: None
    ) -> Iterator[Report]:
        """The reports come in order, while later files are still being verified."""
        files = [_Verification(kernel, options, self.gpu, progress) for kernel in kernels]
        turns = [(file, method) for file in files for method in file.endings]
        if options.fail_fast:  # a file that fails in the interpreter need not be compiled
            turns.sort(key=lambda turn: turn[1] == "compiled")
        on_gpu, on_cpu = list[pool.Task](), list[pool.Task]()
        for file, method in turns:
            task = (partial(file.run, method, self.workers), file.endings[method])
            (on_gpu if method == "gpu" else on_cpu).append(task)
        try:
            pool.start(on_gpu, at_once=1)
            pool.start(on_cpu, self._cores)
            yield from (file.report() for file in files)
        finally:
            for file in files:
                file.is_abandoned = True


class _Verification:
    """One file's jobs. Those of one method run in turn, and the methods side by side."""

    def __init__(
        self, kernel: Kernel, options: Options, gpu: Gpu | None, progress: Progress
    ) -> None:
        self._kernel, self._options, self._gpu, self._progress = kernel, options, gpu, progress
        # A worker keeps the folder that it started in.
        self._jobs = list(plan(replace(kernel, path=kernel.path.absolute()), options, gpu))
        self._results: list[list[Check]] = [[] for _ in self._jobs]
        self._reached: dict[Method, list[Reached]] = {job.method: [] for job in self._jobs}
        self.endings: dict[Method, Future[None]] = {method: Future() for method in self._reached}
        self.is_abandoned = False

    def run(self, method: Method, workers: pool.Pool) -> None:
        with workers.worker(_WORKERS[method]) as worker:
            for job, checks in zip(self._jobs, self._results, strict=True):
                if job.method == method and not self._should_stop():
                    checks.extend(self._perform(job, worker))

    def report(self) -> Report:
        for ending in self.endings.values():
            ending.result()
        report = Report(self._kernel.path, [check for checks in self._results for check in checks])
        if self._options.only is None and not report.failures:
            reached = [each for of_method in self._reached.values() for each in of_method]
            _account_for_the_rest(report, self._kernel, self._jobs, reached)
        if self._gpu is None:
            report.checks.append(Check("gpu", "any", "the compiled code", "not run", NEEDS_A_GPU))
        return report

    def _should_stop(self) -> bool:
        failed = any(check.status == "failed" for checks in self._results for check in checks)
        return self.is_abandoned or (failed and self._options.fail_fast)

    def _perform(self, job: Job, worker: Worker) -> Iterator[Check]:
        running, reached = "start", self._reached[job.method]
        if job.method == "interpreted":
            job = replace(job, interpreted_lines=frozenset().union(*(r.lines for r in reached)))
        try:
            for event in worker.stream(perform, job):
                if isinstance(event, Started):
                    running = event.name
                    self._progress(f"{self._kernel.path.stem}, {job.method}: {running}")
                elif isinstance(event, Reached):
                    reached.append(event)
                else:
                    yield event
        except WorkerDiedError as death:
            yield job.outcome(running, "failed", str(death))
            yield job.outcome("later checks", "not run", AFTER_A_CRASH)


def _account_for_the_rest(
    report: Report, kernel: Kernel, jobs: list[Job], reached: list[Reached]
) -> None:
    """What of the file no check came to. Only the interpreter can tell that of a kernel's lines."""
    source, first = Source(kernel.path), jobs[0]
    if strays := source.tile_keys - {job.tiles.name for job in jobs}:
        detail = f"kgen knows no GPU for the tiles of {', '.join(sorted(strays))}"
        report.checks.append(first.outcome("every tile runs", "failed", detail))
    idle = source.kernels.difference(*(each.kernels for each in reached))
    if any(check.detail == NEEDS_KNOWN_TRITON for check in report.checks):
        idle -= source.gluon_kernels
    elif not any(job.method == "gpu" and job.tiles.architecture == "sm_90" for job in jobs):
        for name in sorted(source.gluon_kernels - idle):
            report.checks.append(Check("gpu", "h100", name, "not run", ONLY_COMPILED))
    if idle and (kernel.spec.signatures or idle == source.kernels):
        detail = f"nothing launches {', '.join(sorted(idle))}"
        report.checks.append(first.outcome("every kernel is launched", "failed", detail))
    lines = source.statements(with_kernels=all(job.method != "gpu" for job in jobs))
    report.unexecuted = sorted(lines.difference(*(each.lines for each in reached)))


def plan(kernel: Kernel, options: Options, gpu: Gpu | None) -> Iterator[Job]:
    """Each set of tiles runs on this GPU if it can, and is interpreted and compiled if not."""
    in_file = Source(kernel.path).tile_keys
    named = [each for each in GPUS if each.name in in_file and each not in kernel.spec.targets]
    named = [*kernel.spec.all_targets[:-1], *named]  # the tables count, whatever the header says
    native = gpu.target if gpu and gpu.target in named else PORTABLE
    for tiles in (*named, PORTABLE):
        if gpu and tiles in (native, PORTABLE):
            yield Job(kernel, "gpu", tiles, options, gpu.architecture, primary=tiles == native)
        else:
            yield Job(kernel, "interpreted", tiles, options)
            if tiles != PORTABLE:
                yield Job(kernel, "compiled", tiles, options, tiles.architecture)
    served = [each for each in GPUS if each not in named and not (gpu and gpu.target == each)]
    for other in served:
        of_its_maker = (each for each in served if each.warp_size == other.warp_size)
        tightest = min(of_its_maker, key=lambda each: each.shared_memory)
        job = Job(kernel, "compiled", PORTABLE, options, other.architecture, primary=False)
        yield replace(job, has_stand_in=other != tightest)
