"""`kgen bench --model --accepted`"""

import dataclasses

import click

from kgen.bench.results import Drafted, ModelJob, perform_drafts
from kgen.cli import common
from kgen.runtime import gpu as gpus
from kgen.runtime.worker import Worker, WorkerDiedError


def run(job: ModelJob, as_json: bool, timeout: float) -> None:
    rows, failure = list[Drafted](), None
    with Worker("gpu", timeout) as worker, common.status() as show:
        gpu = gpus.require(worker, "timing")
        try:
            for row in worker.stream(perform_drafts, job):
                rows.append(row)
                show(f"{len(rows)} timed")
        except WorkerDiedError as death:
            failure = f"Error: {job.document.source}: {death}"
    if as_json:
        common.print_json(gpu=dataclasses.asdict(gpu), results=[*map(dataclasses.asdict, rows)])
    else:
        for batch in dict.fromkeys(row.batch for row in rows):
            _print(job, [row for row in rows if row.batch == batch], gpu.name)
    if failure:
        click.echo(failure, err=True)
        raise SystemExit(1)


def _print(job: ModelJob, rows: list[Drafted], gpu: str) -> None:
    plain = rows[0]
    title = f"Batch {plain.batch} on {gpu}: {job.tokens} tokens after {job.context}, random weights"
    headings = ("tokens for each check", "ms a later token", "of a step", "speed of the whole call")
    table = common.table("", *headings, title=title)
    for column in table.columns[1:]:
        column.justify = "right"
    for row in rows:
        ratios = (row.token_us / plain.token_us, plain.call_us / row.call_us)
        cells = (f"{row.gained:.2f}", f"{row.token_us / 1e3:.3f}", *(f"{r:.2f}x" for r in ratios))
        table.add_row(row.drafts, *cells)
    common.console().print(table, "")
