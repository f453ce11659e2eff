"""`kgen tune`"""

import statistics
import time
from collections.abc import Iterator
from pathlib import Path

import click

from kgen.cli import common
from kgen.codegen import tiles, tunings
from kgen.codegen.render import render_all
from kgen.runtime import gpu as gpus
from kgen.runtime.worker import Worker
from kgen.specs import manifest
from kgen.tune import tuner
from kgen.tune.job import Dropped, Event, Timed, Won
from kgen.workspace import output, project


@click.command()
@common.names_argument
@common.manifest_option
@click.option("--verbose", "-v", is_flag=True, help="Print every candidate's times.")
@click.option("--up-to", type=click.IntRange(min=1), metavar="ROWS", help="Skip larger batches.")
@common.timeout_option
def tune(
    names: tuple[str, ...],
    manifest_path: Path | None,
    verbose: bool,
    up_to: int | None,
    timeout: float,
) -> None:
    """Search for the fastest tiles on this GPU, save them, and render again."""
    settings = manifest.load(manifest_path)
    kernels = project.select(settings, names)
    # Whatever would stop the files from being written should stop us now.
    render_all([kernel.spec for kernel in kernels], tunings.read(settings.tunings))
    paths = [kernel.path for kernel in kernels]
    if any(project.shares_files(settings, kernel) for kernel in kernels):
        texts = project.render(settings.specs, settings.tunings, settings.patcher).texts
        paths += [settings.out / name for name in texts]
    for path in paths:
        output.check_ours(path)

    failed = False
    with Worker("gpu", timeout) as worker:
        gpu = gpus.require(worker, "tuning")
        for kernel in kernels:
            tuner.target_for(kernel.spec, gpu)
        for kernel in kernels:
            click.echo(f"{kernel.spec.name} on {gpu.name}")
            start = time.monotonic()
            try:
                events = tuner.tune(
                    kernel, settings.tunings, gpu, worker, common.warn, up_to, settings
                )
                _follow(events, verbose)
            except tuner.TuningFailedError as error:
                failed = True
                click.echo(f"Error: {error}", err=True)
            else:
                seconds = time.monotonic() - start
                click.echo(f"  rendered {common.shown(kernel.path)} after {seconds:.0f} s")
    raise SystemExit(1 if failed else 0)


def _follow(events: Iterator[tuner.Searching | Event], verbose: bool) -> None:
    with common.progress() as bar:
        task = bar.add_task("starting")
        for event in events:
            if isinstance(event, tuner.Searching):
                label = f"{event.stage}, sizes {', '.join(map(str, event.bucket.sizes))}"
                bar.reset(task, total=event.candidates, description=label)
            elif isinstance(event, Won):
                mean = statistics.geometric_mean(event.times_us)
                print(f"  {label}: {mean:.2f} us with {tiles.describe(event.tile)}", flush=True)
            elif isinstance(event, Dropped):
                bar.advance(task)
                print(f"    dropped {tiles.describe(event.tile)}: {event.reason}", flush=True)
            elif isinstance(event, Timed):
                bar.advance(task)
                if verbose:
                    times = " ".join(f"{time_us:9.2f}" for time_us in event.times_us)
                    print(f"    {times}  {tiles.describe(event.tile)}", flush=True)
