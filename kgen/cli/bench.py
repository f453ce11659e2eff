"""`kgen bench`"""

import dataclasses
from pathlib import Path

import click

from kgen.bench import plot
from kgen.bench.results import CUBLAS_NOTE, OURS, WORKLOADS, Job, Limits, ModelJob, Result, perform
from kgen.cli import bench_drafts, bench_model, bench_serving, common
from kgen.kit import files
from kgen.kit.errors import KgenError, quote
from kgen.planner import config
from kgen.runtime import gpu as gpus
from kgen.runtime.worker import Worker, WorkerDiedError
from kgen.workspace import project

_CLOCKS = {
    "graph_us": "in a CUDA graph",
    "eager_us": "eager, in a loop",
    "idle_us": "one idle call",
}


@click.command()
@common.names_argument
@common.manifest_option
@common.json_option
@click.option("--plot", "plot_path", type=click.Path(path_type=Path), help="A .png, .svg or .pdf.")
@click.option("--sizes", metavar="N,N,...", help="Time these instead of the family's workloads.")
@click.option(
    "--peer",
    "peer_files",
    multiple=True,
    type=click.Path(path_type=Path),
    help="Also time a Python file that has the same entry point. May be repeated.",
)
@click.option("--without", multiple=True, metavar="PEER", help="Leave out a built-in peer.")
@click.option("--model", metavar="PATH | HUB_ID", help="Time its generate; --sizes are batches.")
@click.option("--dtype", help="With --model, in place of its own.")
@click.option("--context", type=click.IntRange(1, 2**20), default=512, help="Tokens in its prompt.")
@click.option("--tokens", type=click.IntRange(2, 2**20), default=256, help="Tokens to generate.")
@click.option(
    "--workload",
    "workloads",
    multiple=True,
    type=click.Choice(WORKLOADS),
    help="With --model, time these requests beside vLLM instead. May be repeated.",
)
@click.option(
    "--accepted",
    multiple=True,
    type=click.FloatRange(1, 8),
    metavar="TOKENS",
    help="With --model, time drafts instead, if each check gains so many. May be repeated.",
)
@common.timeout_option
def bench(
    names: tuple[str, ...],
    manifest_path: Path | None,
    as_json: bool,
    plot_path: Path | None,
    sizes: str | None,
    peer_files: tuple[Path, ...],
    without: tuple[str, ...],
    model: str | None,
    dtype: str | None,
    context: int,
    tokens: int,
    workloads: tuple[str, ...],
    accepted: tuple[float, ...],
    timeout: float,
) -> None:
    """Time the generated files, or a whole model, beside their peers and the GPU's limits."""
    if plot_path:
        plot.check_can_plot(plot_path)
    if model is not None:
        if names or peer_files or manifest_path:
            raise KgenError("--model takes no kernels, --manifest or --peer")
        if (sizes and workloads) or (plot_path and not workloads):
            raise KgenError("with --model, a --workload takes no --sizes, and --plot needs one")
        if accepted and (workloads or without):
            raise KgenError("--accepted takes no --workload or --without")
        document, batches = config.read(model, dtype), _parse_sizes(sizes) or [1]
        if workloads:
            return bench_serving.run(document, workloads, without, as_json, plot_path, timeout)
        whole = ModelJob(document, batches, context, tokens, without, accepted)
        run = bench_drafts.run if accepted else bench_model.run
        return run(whole, as_json, timeout)
    if dtype is not None or workloads or accepted:
        raise KgenError("--accepted, --dtype and --workload are for a model; name one with --model")
    kernels = project.select_on_disk(manifest_path, names)
    jobs = [Job(kernel, _parse_sizes(sizes), peer_files, without) for kernel in kernels]
    for path in peer_files:
        files.read_text(path)

    results = []
    with Worker("gpu", timeout) as worker:
        gpu = gpus.require(worker, "timing")
        for job in jobs:
            results.append(_run(job, worker))
            if not as_json:
                _print(results[-1], gpu.name)
    if as_json:
        kernel_records = list(map(dataclasses.asdict, results))
        common.print_json(gpu=dataclasses.asdict(gpu), kernels=kernel_records)
    if plot_path and (timed := [result for result in results if result.rows]):
        plot.plot(timed, gpu.name, plot_path)
    raise SystemExit(1 if any(result.failure for result in results) else 0)


def _parse_sizes(text: str | None) -> list[int]:
    words = [] if text is None else [word.strip() for word in text.split(",")]
    if not all(word.isdecimal() and len(word) < 11 and int(word) > 0 for word in words):
        raise KgenError(f"--sizes needs positive whole numbers and commas, got {quote(text)}")
    return list(map(int, words))


def _run(job: Job, worker: Worker) -> Result:
    result = Result(job.kernel.spec.name)
    with common.status() as show:
        try:
            for event in worker.stream(perform, job):
                if isinstance(event, Limits):
                    result.limits = event
                else:
                    result.rows.append(event)
                show(f"{result.name}: {len(result.rows)} timed")
        except WorkerDiedError as death:
            result.failure = str(death)
            click.echo(f"Error: {result.name}: {death}", err=True)
    return result


def _print(result: Result, gpu: str) -> None:
    if not (result.rows and result.limits):
        return
    console = common.console()
    console.print(
        f"{result.name} on {gpu}, which reaches {result.limits.bytes_per_us / 1e6:.2f} TB/s "
        f"and {result.limits.flops_per_us / 1e6:.0f} TFLOP/s"
    )
    for clock, title in _CLOCKS.items():
        on_device = clock == "graph_us"
        extra_headings = ["limit", "of limit"] if on_device else []
        table = common.table(f"us, {title}", OURS, *result.peers, *extra_headings)
        for column in table.columns[1:]:
            column.justify = "right"
        for row in result.rows:
            ours = row.contenders[OURS]
            cells = [f"{getattr(ours, clock):.2f}"]
            for peer in result.peers:
                time_us = getattr(row.contenders[peer], clock)
                cells.append(f"{time_us:.2f} ({row.speedup(peer, clock):.2f}x)")
            if on_device:
                cells += [f"{row.floor_us:.2f}", f"{row.floor_us / ours.graph_us:.0%}"]
            table.add_row(row.label, *cells)
        means = (f"({result.mean_speedup(peer, clock):.2f}x)" for peer in result.peers)
        table.add_row("geometric mean", f"{result.mean(clock):.2f}", *means)
        console.print(table, "")
    if any(row.cublas for row in result.rows):
        console.print(CUBLAS_NOTE, "")
    _print_memory(result)


def _print_memory(result: Result) -> None:
    table = common.table("MiB at the peak, beyond arguments and results", OURS, *result.peers)
    for column in table.columns[1:]:
        column.justify = "right"
    for row in result.rows:
        peaks = (row.contenders[name].extra_bytes for name in (OURS, *result.peers))
        table.add_row(row.workload, *(f"{peak / 2**20:.1f}" for peak in peaks))
    common.console().print(table, "")
