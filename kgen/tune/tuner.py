"""Tunes a kernel bucket by bucket, saving each winner at once and outliving bad candidates."""

import dataclasses
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kgen.codegen import render, templating, tiles, tunings
from kgen.kit import fields
from kgen.kit.buckets import Bucket, bounds
from kgen.kit.errors import KgenError
from kgen.kit.family import Stage
from kgen.kit.targets import Target
from kgen.runtime.gpu import Gpu
from kgen.runtime.worker import Worker, WorkerDiedError
from kgen.specs.manifest import Manifest
from kgen.specs.spec import Spec
from kgen.tune.job import Dropped, Event, Job, Trying, Won, perform
from kgen.workspace import output, project
from kgen.workspace.project import Kernel


class TuningFailedError(RuntimeError):
    pass


@dataclass(frozen=True)
class Searching:
    """Sent as the search of a bucket begins."""

    stage: str
    bucket: Bucket
    candidates: int


def target_for(spec: Spec, gpu: Gpu) -> Target:
    if gpu.target is None:
        raise KgenError(f"{gpu.name} ({gpu.architecture}) is not among the GPUs that kgen tunes")
    if gpu.target not in spec.targets:
        raise KgenError(f"{spec.name}: add {gpu.target.name!r} to its targets to tune on this GPU")
    # GPUs of one architecture differ in size: an H20 has 78 multiprocessors, and an H100 132.
    count = gpu.multiprocessors or gpu.target.multiprocessors
    return dataclasses.replace(gpu.target, multiprocessors=count)


def tune(
    kernel: Kernel,
    store: Path,
    gpu: Gpu,
    worker: Worker,
    notify: output.Notify = output.silently,
    up_to: int | None = None,
    manifest: Manifest | None = None,
) -> Iterator[Searching | Event]:
    """Save the winners in `store` and render the file again, even if this is interrupted.

    With `up_to`, buckets of larger sizes keep their tiles. Over several axes, that is the first.
    If the manifest's folder has shared files, all of it is rendered, since tiles shape the code.
    """
    spec, target = kernel.spec, target_for(kernel.spec, gpu)
    try:
        for stage in spec.stages:
            for index, bucket in enumerate(stage.buckets):
                if up_to and min(bounds(size)[0] for size in bucket.sizes) > up_to:
                    continue
                tables = tiles.choose(spec, tunings.read(store))
                current = tables[stage.name][target.name][index].tile
                pool = candidates(spec, stage, target, bucket, current)
                rival = tries_cublas(spec, stage, target, bucket)
                job = Job(spec, tables, target, stage.name, bucket, pool, tries_cublas=rival)
                yield Searching(stage.name, bucket, len(pool) + rival)
                for event in _search(job, worker):
                    if isinstance(event, Won):
                        tunings.save(store, [_tuning(job, event, gpu)])
                    yield event
    finally:
        # Under the lock, or this could overwrite what a later tuner has just rendered.
        with tunings.locked(store):
            if manifest and project.shares_files(manifest, kernel):
                rendered, _ = project.update(
                    manifest.specs, manifest.out, store, notify, manifest.patcher
                )
                output.clear_subfolders(manifest.out, rendered.texts, notify)
            else:
                text = render.render(spec, tiles.choose(spec, tunings.read(store)))
                output.write(kernel.path.parent, {kernel.path.name: text}, notify)


def candidates(
    spec: Spec, stage: Stage[Any], target: Target, bucket: Bucket, current: Any
) -> list[Any]:
    """The current tile always competes, so tuning again cannot make things worse."""
    proposed = [current, stage.heuristic(target, bucket), *stage.candidates(target, bucket)]
    pins = spec.pins_for(stage, target)
    pinned = [stage.pinned(tile, pins, target) for tile in proposed] if pins else proposed
    own = dict.fromkeys(map(tiles.without_cublas, pinned))
    return [tile for tile in own if stage.why_invalid(tile, target) is None]


def tries_cublas(spec: Spec, stage: Stage[Any], target: Target, bucket: Bucket) -> bool:
    """A pin asks for the Triton tile, unless it names cuBLAS."""
    pins = spec.pins_for(stage, target)
    return stage.offers_cublas(target, bucket) and pins.get("cublas", not pins)


def _search(job: Job, worker: Worker) -> Iterator[Event]:
    """After a crash or a hang, start again without the candidate that caused it."""
    last_fault = "none is left"
    while job.candidates:
        suspect = None
        try:
            for event in worker.stream(perform, job):
                suspect = event.tile if isinstance(event, Trying) else suspect
                last_fault = event.reason if isinstance(event, Dropped) else last_fault
                yield event
            if isinstance(event, Won):
                return
            break
        except WorkerDiedError as death:
            last_fault = str(death)
        if suspect is not None:
            yield Dropped(suspect, last_fault)
            left = [tile for tile in job.candidates if tile != suspect]
            rival = job.tries_cublas and suspect in job.candidates
            job = dataclasses.replace(job, candidates=left, tries_cublas=rival)
        elif job.compile_in_parallel:  # one at a time shows which candidate kills the compiler
            job = dataclasses.replace(job, compile_in_parallel=False)
        else:
            break
    raise TuningFailedError(f"{job.spec.name}: no tile for {job.stage} works: {last_fault}")


def _tuning(job: Job, winner: Won, gpu: Gpu) -> tunings.Tuning:
    family, stage = job.spec.family, next(s for s in job.spec.stages if s.name == job.stage)
    return tunings.Tuning(
        family=family.name,
        parameters=dict(family.tuning_key(job.spec.parameters)),
        gpu=job.target.name,
        stage=job.stage,
        bucket=tunings.stored_limit(stage, job.bucket),
        tile=fields.stated(winner.tile),
        time_us=round(statistics.geometric_mean(winner.times_us), 2),
        triton=gpu.triton,
        template=templating.kernel_hash(family, stage),
    )
