"""Compiles, verifies and times one bucket's candidates, inside a worker."""

import functools
import os
import statistics
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import ModuleType
from typing import Any

import torch

from kgen import loader, render, timing
from kgen.errors import describe
from kgen.tensors import Tensors
from kgen.tiles import Choice
from kgen.tune.job import Dropped, Event, Job, Timed, Trying, Won
from kgen.verify import cases, compiler

_FINALISTS = 4
_HEAT_ROUNDS = 3
_FINAL_ROUNDS = 15

# Neighbouring buckets share most candidates, and a loaded module keeps its compiled kernels.
_load = functools.lru_cache(maxsize=1024)(loader.load_source)


class Search:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._harness = job.spec.family.harness(job.spec.parameters)
        self._screening = list(self._harness.screening(job.bucket.sizes))
        self._workloads = [self._harness.workload(size) for size in job.bucket.sizes]
        self._buffers = [timing.Buffers(workload) for workload in self._workloads]

    def run(self) -> Iterator[Event]:
        modules = {tile: self._render(tile) for tile in self._job.candidates}
        if self._job.compile_in_parallel:
            self._compile(list(modules.values()))
        reference = self._harness.reference()
        expected = [cases.expect(case, reference, "cuda", seed=0) for case in self._screening]

        heats = {}
        for tile, module in modules.items():
            yield Trying(tile)
            try:
                for case, wanted in zip(self._screening, expected, strict=True):
                    cases.check(case, module, wanted, "cuda", seed=0)
                (heats[tile],) = self._race([module], _HEAT_ROUNDS)
            except Exception as error:
                torch.cuda.synchronize()  # a faulted GPU raises here, and the worker is replaced
                yield Dropped(tile, describe(error))
            else:
                yield Timed(tile, heats[tile])

        yield Trying(None)
        if finalists := ranked(heats)[:_FINALISTS]:
            times = self._race([modules[tile] for tile in finalists], _FINAL_ROUNDS)
            final = dict(zip(finalists, times, strict=True))
            winner = ranked(final)[0]
            yield Won(winner, final[winner])

    def _render(self, tile: Any) -> ModuleType:
        """The file as it would be if this tile served every size of its stage."""
        job = self._job
        table = {**job.tables[job.stage], job.target.name: [Choice(None, tile, "tuned")]}
        return _load(render.render(job.spec, {**job.tables, job.stage: table}))

    def _compile(self, modules: Sequence[ModuleType]) -> None:
        """Errors are ignored here: they come again when the candidate runs, and drop it."""
        tensors = Tensors("cuda")
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            for module in modules:
                with suppress(Exception), compiler.recorded_launches() as compilations:
                    self._screening[0].prepare(module, tensors)()
                    for compilation in compilations:
                        pool.submit(compilation)

    def _race(self, modules: Sequence[ModuleType], rounds: int) -> list[tuple[float, ...]]:
        """Each module's time at each size."""
        by_size = []
        for workload, buffers in zip(self._workloads, self._buffers, strict=True):
            clocks = {m: timing.GraphClock(buffers.calls(m), workload.cold) for m in modules}
            by_size.append(timing.interleaved(clocks, rounds).values())
        return list(zip(*by_size, strict=True))


def ranked(times: dict[Any, tuple[float, ...]]) -> list[Any]:
    """Fastest first, by the geometric mean over the sizes."""
    return sorted(times, key=lambda tile: statistics.geometric_mean(times[tile]))
