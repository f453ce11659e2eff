"""Checks and times one file and its peers, inside a worker."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from functools import partial

import torch

from kgen.bench.results import OURS, OWN_KERNELS, Job, Limits, Measurement, Row
from kgen.kit.errors import KgenError, describe, unknown
from kgen.kit.harness import Call, Harness, Implementation, Workload
from kgen.runtime import cublas, loader, timing
from kgen.verify import cases

_ROUNDS = 15


def measure(job: Job) -> Iterator[Limits | Row]:
    spec = job.kernel.spec
    harness = spec.family.harness(spec.parameters)
    harness = harness.with_gradients() or harness
    ours = loader.load_file(job.kernel.path)
    files = {path.name: loader.load_file(path) for path in job.peer_files}
    own = (
        {OWN_KERNELS: cublas.refuse(loader.load_file(job.kernel.path))}
        if cublas.is_in(ours)
        else {}
    )
    for name in set(job.without) - set(harness.peers()):
        raise unknown("peer", name, harness.peers())

    yield limits()
    for workload in map(harness.workload, job.sizes) if job.sizes else harness.workloads():
        answers: list[bool] = []
        with cublas.watched(ours, answers):
            for module in (ours, *own.values()):
                _check(module, harness, workload)
        peers = {name: peer for name, peer in harness.peers().items() if name not in job.without}
        row = _race(workload, {OURS: ours, **own, **peers, **files})
        yield dataclasses.replace(row, cublas=any(answers))


def _check(module: Implementation, harness: Harness, workload: Workload) -> None:
    """A wrong kernel is not worth timing."""
    expected = cases.expect(workload.case, harness.reference(), "cuda", seed=0)
    cases.check(workload.case, module, expected, "cuda", seed=0)


def _race(workload: Workload, contenders: Mapping[str, Implementation]) -> Row:
    buffers = timing.Buffers(workload)
    calls = {}
    for name, contender in contenders.items():
        try:
            calls[name] = buffers.calls(contender)
            calls[name][0]()
        except Exception as error:
            raise KgenError(f"{name} cannot run {workload.case.name}: {describe(error)}") from None

    graphs = {name: timing.GraphClock(each, workload.cold) for name, each in calls.items()}
    graph = timing.interleaved(graphs, _ROUNDS)
    first = {name: each[0] for name, each in calls.items()}
    extra = {name: _extra_bytes(call) for name, call in first.items()}
    eager = timing.interleaved({name: timing.eager_clock(c) for name, c in first.items()}, _ROUNDS)
    idle = timing.interleaved(
        {n: partial(timing.idle_call_us, c) for n, c in first.items()}, _ROUNDS
    )

    gpu = limits()
    floor = max(workload.bytes_moved / gpu.bytes_per_us, workload.matrix_flops / gpu.flops_per_us)
    measured = {n: Measurement(graph[n], eager[n], idle[n], extra[n]) for n in contenders}
    return Row(workload.case.name, floor, measured)


def _extra_bytes(call: Call) -> int:
    torch.cuda.reset_peak_memory_stats()
    results = call()
    extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    del results
    return extra


@functools.cache
def limits() -> Limits:
    side = 8192
    x, y = (torch.randn(2, side, side, dtype=torch.bfloat16, device="cuda") for _ in range(2))
    add = timing.interleaved({"add": timing.GraphClock([partial(torch.add, x, y)])}, _ROUNDS)
    dot = timing.interleaved({"dot": timing.GraphClock([partial(torch.mm, x[0], y[0].T)])}, 5)
    return Limits(3 * x.nbytes / add["add"], 2 * side**3 / dot["dot"])
