"""`kgen verify`"""

import dataclasses
import itertools
import shlex
import textwrap
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import click

from kgen.cli import common
from kgen.kit.errors import KgenError
from kgen.specs import manifest
from kgen.verify import mutation
from kgen.verify.job import Options
from kgen.verify.report import (
    AFTER_A_CRASH,
    NEEDS_A_GPU,
    NEEDS_KNOWN_TRITON,
    NEEDS_MEMORY,
    NEEDS_RENDERING,
    NEEDS_THOROUGH,
    ONLY_COMPILED,
    ONLY_REPEATS,
    THROUGH_CUBLAS,
    Check,
    Report,
    Resources,
)
from kgen.verify.verifier import Verifier
from kgen.workspace import assembly, project

_FAILURES_SHOWN = 5  # for each file, since one fault often fails most cases
_ADVICE = {
    ONLY_REPEATS: "Checks that repeat the same code with other sizes or tiles, or for other GPUs. "
    "Run `kgen verify --thorough` before a release.",
    NEEDS_A_GPU: "Checks that need a GPU. "
    "Run `kgen verify --thorough` on the one that you will serve on.",
    ONLY_COMPILED: "Gluon kernels, which were only compiled: they have no interpreter. "
    "Run `kgen verify --thorough` on a Hopper GPU.",
    NEEDS_KNOWN_TRITON: "Gluon kernels, which a file takes only on a Triton that it knows. "
    "Upgrade kgen and render again.",
    NEEDS_THOROUGH: "Checks of CUDA graphs, streams, torch.compile and huge tensors. "
    "Run `kgen verify --thorough` before a release.",
    NEEDS_MEMORY: "Checks that need more GPU memory. Free some, or verify on a larger GPU.",
    NEEDS_RENDERING: "Checks that need a newer file. Run `kgen render`, and verify again.",
    AFTER_A_CRASH: "The checks after a crash. Fix that failure, and verify again.",
}


@click.command()
@common.names_argument
@common.manifest_option
@common.json_option
@click.option("--verbose", "-v", is_flag=True, help="Say in full what ran and what did not.")
@click.option("--thorough", is_flag=True, help="Run every check that this machine can.")
@click.option("--seed", type=int, default=0, show_default=True, help="Of the inputs.")
@click.option("--case", "only", metavar="NAME", help="Run only the check of this name.")
@click.option("--fail-fast", is_flag=True, help="Stop at each file's first failure.")
@click.option("--no-gpu", is_flag=True, help="Interpret and compile even if there is a GPU.")
@click.option(
    "--mutants",
    type=click.IntRange(min=1),
    metavar="N",
    help="Also break each file in N ways, and list those that would pass.",
)
@click.option(
    "--jobs",
    "-j",
    type=click.IntRange(1, 256),
    metavar="N",
    help="Cores to interpret and compile on.  [default: all, up to 4]",
)
@common.timeout_option
def verify(
    names: tuple[str, ...],
    manifest_path: Path | None,
    as_json: bool,
    verbose: bool,
    thorough: bool,
    seed: int,
    only: str | None,
    fail_fast: bool,
    no_gpu: bool,
    mutants: int | None,
    jobs: int | None,
    timeout: float,
) -> None:
    """Check the generated files on disk against torch."""
    if mutants and (as_json or only):
        raise KgenError("--mutants needs every check, and a plain report; drop --case and --json")
    kernels = project.select_on_disk(manifest_path, names)
    _warn_if_stale(manifest_path, kernels)
    options, reports = Options(seed, thorough, only, fail_fast), []
    with Verifier(timeout, use_gpu=not no_gpu, cores=jobs) as verifier:
        batches = [[kernel] for kernel in kernels] if mutants else [kernels]
        for kernel, report in (pair for b in batches for pair in _verified(verifier, b, options)):
            if only and not any(
                options.selects(c.name) or c.status == "failed" for c in report.checks
            ):
                raise KgenError(f"{common.shown(kernel.path)} has no check named {only!r}")
            reports.append(report)
            if not as_json:
                click.echo("\n".join(_describe(report, options, verbose)))
            if mutants and report.passed:
                _try_mutants(verifier, kernel, report, mutants, options)

    failed = sum(not report.passed for report in reports)
    if as_json:
        gpu = verifier.gpu and dataclasses.asdict(verifier.gpu)
        common.print_json(passed=not failed, gpu=gpu, seed=seed, files=list(map(_record, reports)))
    else:
        for line in _not_run(reports) if only is None else ():
            click.echo(line)
        click.echo(f"{len(reports) - failed} passed, {failed} failed")
    raise SystemExit(1 if failed else 0)


def _verified(
    verifier: Verifier, kernels: list[project.Kernel], options: Options
) -> Iterator[tuple[project.Kernel, Report]]:
    """Each wait has a status line of its own, which is gone before the report is printed."""
    reports = verifier.verify_all(kernels, options, lambda text: show(text))
    for kernel in kernels:
        with common.status() as show:
            report = next(reports)
        yield kernel, report


def _try_mutants(
    verifier: Verifier, kernel: project.Kernel, report: Report, count: int, options: Options
) -> None:
    whole = assembly.read(kernel.path)
    chosen = mutation.sample(whole.text, count, options.seed, report.unexecuted)
    survivors = 0
    for mutant in mutation.survivors(verifier, kernel, chosen, options.thorough):
        survivors += 1
        click.echo(
            f"  {'survived':<12}{whole.place(mutant.line)}: {mutant.before}  ->  {mutant.after}"
        )
    click.echo(f"  {'mutants':<12}{len(chosen) - survivors} of {len(chosen)} fail, as they should")


def _warn_if_stale(manifest_path: Path | None, kernels: list[project.Kernel]) -> None:
    try:
        stale = project.stale(manifest.load(manifest_path), kernels)
    except KgenError as error:  # the files can still be verified
        return common.warn(f"cannot tell whether these files are stale: {error}")
    for kernel in stale:
        path = common.shown(kernel.path)
        common.warn(f"{path} is stale: it is not what `kgen render` would write now")


def _record(report: Report) -> dict[str, object]:
    unexecuted = _unexecuted(report)
    return {
        "path": common.shown(report.path),
        "passed": report.passed,
        "proved": report.proved,
        "unexecuted_lines": unexecuted.pop("", []),
        "unexecuted_shared_lines": unexecuted,
        "checks": list(map(dataclasses.asdict, report.checks)),
    }


def _describe(report: Report, options: Options, verbose: bool) -> Iterator[str]:
    verdict = click.style("PASS", fg="green") if report.passed else click.style("FAIL", fg="red")
    yield f"{verdict} {common.shown(report.path)}: {_summary(report)}"
    if verbose:
        yield from _details(report)
    yield from _failures(report, options)


def _summary(report: Report) -> str:
    passed = Counter(check.method for check in report.checks if check.status == "passed")
    words = {"gpu": "on the GPU", "interpreted": "interpreted", "compiled": "compiled"}
    counts = [f"{count} {words[method]}" for method, count in passed.items()]
    if failed := len(report.failures):
        counts.append(f"{failed} failed")
    return ", ".join(counts)


def _not_run(reports: list[Report]) -> Iterator[str]:
    """Each kind of thing that did not run, and what to do about it."""
    reasons = Counter(c.detail for r in reports for c in r.checks if c.status == "not run")
    rows = [(reasons[reason], advice) for reason, advice in _ADVICE.items() if reasons[reason]]
    if lines := sum(len(report.unexecuted) for report in reports):
        advice = "If you edited a file, see with --verbose that your lines are not among them."
        rows.append((lines, f"Lines that no check came to. {advice}"))
    if rows:
        yield "Not run:"
    for count, advice in rows:
        yield from textwrap.wrap(
            advice, 100, initial_indent=f"{count:>7,}  ", subsequent_indent=" " * 9
        )


def _details(report: Report) -> Iterator[str]:
    passed: dict[tuple[str, str], list[Check]] = {}
    skipped: dict[str, dict[str, None]] = {}
    for check in report.checks:
        if check.status == "passed":
            passed.setdefault((check.method, _where(check)), []).append(check)
        elif check.status == "not run":
            place = f" ({check.method}, {_where(check)})" * (check.detail == ONLY_REPEATS)
            skipped.setdefault(check.detail + place, {})[check.name] = None
    for (method, where), checks in passed.items():
        yield f"  {method:<12}{where}: {len(checks)} passed{_resources(checks)}"
    if handed := dict.fromkeys(c.name for c in report.checks if c.detail == THROUGH_CUBLAS):
        yield from _wrapped("cuBLAS", f"{THROUGH_CUBLAS}: {'; '.join(handed)}")
    for reason, names in skipped.items():
        yield from _wrapped("not run", f"{reason}: {'; '.join(names)}")
    for shared, lines in _unexecuted(report).items():
        yield from _wrapped("never ran", f"{shared} lines {_ranges(lines)}".lstrip())


def _unexecuted(report: Report) -> dict[str, list[int]]:
    return assembly.read(report.path).by_file(report.unexecuted) if report.unexecuted else {}


def _wrapped(label: str, text: str) -> list[str]:
    return textwrap.wrap(text, 100, initial_indent=f"  {label:<12}", subsequent_indent=" " * 14)


def _ranges(lines: list[int]) -> str:
    runs = itertools.groupby(enumerate(lines), lambda pair: pair[1] - pair[0])
    spans = ([line for _, line in run] for _, run in runs)
    return ", ".join(f"{span[0]}" + f"-{span[-1]}" * (len(span) > 1) for span in spans)


def _failures(report: Report, options: Options) -> Iterator[str]:
    for check in report.failures[:_FAILURES_SHOWN]:
        command = ["kgen", "verify", common.shown(report.path), "--case", check.name]
        command += ["--seed", str(options.seed), *["--thorough"] * options.thorough]
        yield f"  {'failed':<12}{check.name} ({check.method}, {_where(check)}): {check.detail}"
        yield f"  {'':<12}repeat with: {shlex.join(command)}"
    if hidden := len(report.failures[_FAILURES_SHOWN:]):
        yield f"  {'failed':<12}{hidden} more, which --json lists"


def _where(check: Check) -> str:
    return f"{check.tiles} tiles" + (f" on {check.architecture}" if check.architecture else "")


def _resources(checks: list[Check]) -> str:
    needs = [check.resources for check in checks if check.resources]
    if not needs:
        return ""
    most = Resources.most(needs)
    return (
        f"; {most.shared_memory:,} B shared memory, {most.registers} registers, "
        f"{most.spilled} B spilled"
    )
