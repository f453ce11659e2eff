"""`kgen init` and `kgen new`"""

from pathlib import Path

import click

from kgen.cli import common
from kgen.kit import files
from kgen.kit.errors import KgenError
from kgen.models import config, kernels, proteins, survey, training
from kgen.specs import manifest
from kgen.workspace import starter

_BEYOND_PAIRS = "all but its triangle modules and narrow transitions"


@click.command()
@click.option(
    "--model",
    metavar="PATH | HUB_ID | NAME",
    help=f"A config.json, its folder, a hub id, or one of {', '.join(proteins.MODELS)}.",
)
@click.option("--revision", help="The branch, tag or commit of a model on the hub.")
@click.option("--tp", type=click.IntRange(min=1), help="Shard the GEMMs over this many GPUs.")
@click.option("--dtype", help="In place of the model's own.")
@click.option("--training", "trains", is_flag=True, help="Add the kernels that train the model.")
@click.option("--target", multiple=True, metavar="GPU", help="May be repeated. [default: h100]")
def init(
    model: str | None,
    revision: str | None,
    tp: int | None,
    dtype: str | None,
    trains: bool,
    target: tuple[str, ...],
) -> None:
    """Write a kgen.toml here: a commented starter, or all the kernels of a model."""
    starter.require_no_manifest(Path.cwd())
    if model is None and (revision or tp or dtype or trains):
        raise KgenError("--revision, --tp, --dtype and --training are for a --model; name one")
    if trains and (tp or 1) > 1:
        raise KgenError("--training is not for --tp; DDP and FSDP2 need no other kernels")
    entries, left = starter.EXAMPLE, list[str]()
    if model is not None:
        entries, left = _entries(model, dtype, revision, tp or 1, trains)
    path = starter.write_manifest(Path.cwd(), entries, target, patcher=model is not None)
    if left:
        click.echo(f"left without kernels: {', '.join(left)}")
    click.echo(f"wrote {common.shown(path)}; next: kgen render && kgen verify")


def _entries(
    source: str, dtype: str | None, revision: str | None, ranks: int, trains: bool
) -> tuple[list[starter.Entry], list[str]]:
    """And what gets none. A checkout of a protein model may have its name, but no config.json."""
    protein = None if files.exists(Path(source, "config.json")) else proteins.named(source, dtype)
    if protein is not None:
        if revision or ranks > 1:
            raise KgenError(f"--revision and --tp are not for {source}")
        return proteins.entries(protein, trains), [_BEYOND_PAIRS]
    document = config.read(source, dtype, revision)
    if document.is_described:
        model = config.describe(document)
        others = ["all but its language model"] * (document.model_type != document.text_type)
        if trains and document.scheme:
            raise KgenError("--training is not for a quantized model")
        planned = kernels.entries(model, ranks) + (training.entries(document) if trains else [])
        if document.has_adapter and ranks == 1:
            planned += survey.projections(document, planned)
        return planned, [*others, *kernels.left(model)]
    if ranks > 1:
        raise KgenError(f"--tp: kgen has no description of how to shard {document.model_type}")
    if protein := proteins.configured(document):
        return proteins.entries(protein, trains), [_BEYOND_PAIRS]
    if trains:
        raise KgenError(f"--training: kgen has no description of {document.model_type}")
    entries, left = survey.entries(document)
    return entries, [*left, "attention", "generate's loop"]


@click.command()
@click.argument("name")
@common.manifest_option
def new(name: str, manifest_path: Path | None) -> None:
    """Start a family of your own, and add it to the manifest."""
    for path in starter.write_family(name, manifest.load(manifest_path)):
        click.echo(f"wrote {common.shown(path)}")
