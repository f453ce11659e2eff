"""`kgen export`"""

import json
from pathlib import Path

import click

from kgen.cli import common
from kgen.kit import files
from kgen.kit.errors import KgenError
from kgen.planner.flashinfer_bench import flashinfer_solution
from kgen.workspace import project


@click.command()
@click.argument("name", metavar="NAME | FILE")
@click.option("--to", type=click.Choice(["flashinfer-bench"]), required=True, expose_value=False)
@click.option("--out", type=click.Path(path_type=Path, dir_okay=False), help="Default: NAME.json.")
@click.option("--author", default="kgen", show_default=True)
@click.option("--definition", help="Default: the benchmark's own name for this shape.")
@common.manifest_option
def export(
    name: str, out: Path | None, author: str, definition: str | None, manifest_path: Path | None
) -> None:
    """Write a generated file as a FlashInfer-Bench Solution, and print where."""
    if not author.strip():
        raise KgenError("--author needs a name")
    (kernel,) = project.select_on_disk(manifest_path, [name])
    solution = flashinfer_solution(kernel, author, definition)
    path = out or Path(f"{kernel.spec.name}.json")
    if path.exists() and f'"name": "{solution["name"]}"' not in files.read_text(path):
        raise KgenError(f"{path}: is not an export of this kernel, so it is left alone")
    files.write_all({path: json.dumps(solution, indent=2) + "\n"})
    click.echo(common.shown(path))
