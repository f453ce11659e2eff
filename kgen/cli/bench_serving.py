"""`kgen bench --model --workload`"""

import dataclasses
import importlib.util
from collections.abc import Sequence
from pathlib import Path

import click

from kgen.bench import plot
from kgen.bench.results import ENGINES, VLLM, WORKLOADS, Served, ServingJob, perform_serving
from kgen.cli import common
from kgen.kit.errors import unknown
from kgen.planner.config import Document
from kgen.runtime import gpu as gpus
from kgen.runtime.worker import Worker, WorkerDiedError


def run(
    document: Document,
    workloads: Sequence[str],
    without: Sequence[str],
    as_json: bool,
    plot_path: Path | None,
    timeout: float,
) -> None:
    """Each engine has a process of its own, and with it the whole GPU."""
    for name in set(without) - {*ENGINES[1:]}:
        raise unknown("peer", name, ENGINES[1:])
    absent = [] if importlib.util.find_spec("vllm") else [VLLM]
    engines, found, failures = [e for e in ENGINES if e not in (*without, *absent)], [], []
    with common.progress() as bar:
        task = bar.add_task("starting", total=len(engines) * len(workloads))
        for number, engine in enumerate(engines):
            bar.update(task, description=engine, completed=number * len(workloads))
            with Worker("gpu", timeout) as worker:
                gpu = gpus.require(worker, "timing")
                try:
                    for served in worker.stream(
                        perform_serving, ServingJob(document, engine, workloads)
                    ):
                        found.append(served)
                        bar.advance(task)
                except WorkerDiedError as death:
                    failures.append(f"Error: {engine}: {death}")
    if as_json:
        common.print_json(gpu=dataclasses.asdict(gpu), results=[*map(dataclasses.asdict, found)])
    else:
        _print(found, workloads, gpu.name)
    if plot_path and found:
        plot.plot_serving(found, f"{document.model_type} on {gpu.name}", plot_path)
    for failure in failures:
        click.echo(failure, err=True)
    raise SystemExit(1 if failures else 0)


def _print(found: Sequence[Served], workloads: Sequence[str], gpu: str) -> None:
    headings = (f"{name}: {WORKLOADS[name]}" for name in workloads)
    table = common.table("", *headings, title=f"On {gpu}, with random weights")
    for column in table.columns[1:]:
        column.justify = "right"
    for engine in dict.fromkeys(each.engine for each in found):
        table.add_row(engine, *(each.shown for each in found if each.engine == engine))
    common.console().print(table, "")
