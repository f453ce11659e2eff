"""Compiles, verifies and times one bucket's candidates, inside a worker."""

import dataclasses
import functools
import os
import statistics
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import ModuleType
from typing import Any

import torch

from kgen.codegen import render
from kgen.codegen.tiles import Choice
from kgen.kit.errors import describe
from kgen.kit.tensors import Tensors
from kgen.runtime import loader, timing
from kgen.tune.job import Dropped, Event, Job, Timed, Trying, Won
from kgen.tune.turns import gpu_turn
from kgen.verify import cases, compiler
from kgen.verify.compiler import Compilation

_FINALISTS = 4
_FINAL_MARGIN = 1.06  # a candidate further behind the leader than this has lost already
_CUBLAS_MARGIN = 1.03  # it must win by more than a GPU's drift, since it costs PDL and a workspace
_HEAT_ROUNDS = 3
_FINAL_ROUNDS = 9

# Neighbouring buckets share most candidates, and a loaded module keeps its compiled kernels.
_load = functools.lru_cache(maxsize=1024)(loader.load_source)


def search(job: Job) -> Iterator[Event]:
    return Search(job).run()


class Search:
    def __init__(self, job: Job) -> None:
        self._job = job
        harness = job.spec.family.harness(job.spec.parameters)
        is_backward = any(stage.backward for stage in job.spec.stages if stage.name == job.stage)
        self._harness = (is_backward and harness.with_gradients()) or harness
        self._screening = list(self._harness.screening(job.bucket.sizes))
        self._workloads = [self._harness.workload(size) for size in job.bucket.sizes]
        self._buffers = [timing.Buffers(workload) for workload in self._workloads]

    def run(self) -> Iterator[Event]:
        modules = {tile: self._render(tile) for tile in self._job.candidates}
        if self._job.compile_in_parallel:
            self._compile(list(modules.values()))
        with gpu_turn():
            yield from self._compete(modules)

    def _compete(self, modules: Mapping[Any, ModuleType]) -> Iterator[Event]:
        reference = self._harness.reference()
        expected = [cases.expect(case, reference, "cuda", seed=0) for case in self._screening]

        heats = {}
        for tile, module in modules.items():
            yield Trying(tile)
            yield (heat := self._heat(tile, module, expected))
            if isinstance(heat, Timed):
                heats[tile] = heat.times_us

        yield Trying(None)
        final = finalists(heats)
        if len(final) > 1:
            times = self._race([modules[tile] for tile in final], _FINAL_ROUNDS)
            final = dict(zip(final, times, strict=True))
        if not final:
            return
        best = ranked(final)[0]
        winner = Won(best, final[best])
        if self._job.tries_cublas:
            rival = dataclasses.replace(best, cublas=True)
            # The file's other tiles take the rows of a short last wave, so they race too.
            ours, theirs = map(self._render_in_place, (best, rival))
            yield Trying(rival)
            yield (heat := self._heat(rival, theirs, expected))
            if isinstance(heat, Timed):
                own_us, cublas_us = self._race([ours, theirs], _FINAL_ROUNDS)
                winner = Won(rival, cublas_us) if cublas_wins(own_us, cublas_us) else winner
        yield winner

    def _heat(
        self, tile: Any, module: ModuleType, expected: Sequence[cases.Expected]
    ) -> Timed | Dropped:
        try:
            for case, wanted in zip(self._screening, expected, strict=True):
                cases.check(case, module, wanted, "cuda", seed=0)
            return Timed(tile, *self._race([module], _HEAT_ROUNDS))
        except Exception as error:
            torch.cuda.synchronize()  # a faulted GPU raises here, and the worker is replaced
            return Dropped(tile, describe(error))

    def _render(self, tile: Any) -> ModuleType:
        """The file as it would be if this tile served every size of its stage."""
        limit = self._job.bucket.limit
        endless = (None,) * len(limit) if isinstance(limit, tuple) else None
        return self._render_with([Choice(endless, tile, "tuned")])

    def _render_in_place(self, tile: Any) -> ModuleType:
        """The file as it would be if this tile won its bucket."""
        job, won = self._job, Choice(self._job.bucket.limit, tile, "tuned")
        row = job.tables[job.stage][job.target.name]
        return self._render_with([won if each.limit == won.limit else each for each in row])

    def _render_with(self, row: Sequence[Choice]) -> ModuleType:
        job = self._job
        table = {**job.tables[job.stage], job.target.name: row}
        return _load(render.render(job.spec, {**job.tables, job.stage: table}))

    def _compile(self, modules: Sequence[ModuleType]) -> None:
        """Errors are ignored here: they come again when the candidate runs, and drop it."""
        with gpu_turn():
            tensors = [Tensors("cuda") for _ in self._screening]
            needs = [self._compilations(module, tensors) for module in modules]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            for compilations in needs:
                pool.submit(_compile_and_load, compilations)

    def _compilations(self, module: ModuleType, tensors: Sequence[Tensors]) -> list[Compilation]:
        with compiler.recorded_launches() as compilations, suppress(Exception):
            for case, own in zip(self._screening, tensors, strict=True):
                case.prepare(module, own)()
        return compilations

    def _race(self, modules: Sequence[ModuleType], rounds: int) -> list[tuple[float, ...]]:
        """Each module's time at each size."""
        by_size = []
        for workload, buffers in zip(self._workloads, self._buffers, strict=True):
            clocks = {m: timing.GraphClock(buffers.calls(m), workload.cold) for m in modules}
            by_size.append(timing.interleaved(clocks, rounds).values())
        return list(zip(*by_size, strict=True))


def _compile_and_load(compilations: Sequence[Compilation]) -> None:
    """One after another, since most are the same kernel and then cost nothing."""
    for compilation in compilations:
        _ = compilation().run  # builds the launcher, which takes a C compiler


def finalists(heats: Mapping[Any, tuple[float, ...]]) -> dict[Any, tuple[float, ...]]:
    means = {tile: statistics.geometric_mean(heats[tile]) for tile in ranked(heats)[:_FINALISTS]}
    cutoff = min(means.values(), default=0) * _FINAL_MARGIN
    return {tile: heats[tile] for tile, mean in means.items() if mean <= cutoff}


def cublas_wins(own_us: Sequence[float], cublas_us: Sequence[float]) -> bool:
    return statistics.geometric_mean(own_us) >= _CUBLAS_MARGIN * statistics.geometric_mean(
        cublas_us
    )


def ranked(times: Mapping[Any, tuple[float, ...]]) -> list[Any]:
    """Fastest first, by the geometric mean over the sizes."""
    return sorted(times, key=lambda tile: statistics.geometric_mean(times[tile]))
