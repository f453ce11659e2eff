"""`kgen init` and `kgen new`"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from kgen.cli import common
from kgen.kit import files
from kgen.kit.errors import KgenError
from kgen.planner import config, proteins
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
@click.option(
    "--fallbacks",
    is_flag=True,
    help="Add kernels for single modules, which serve layers that have a hook or an adapter.",
)
@click.option("--paged", is_flag=True, help="Add the paged cache, for many sequences at once.")
@click.option(
    "--lora",
    "lora_rank",
    type=click.IntRange(1, 256),
    metavar="RANK",
    help="Add the kernels with which generate reads a LoRA that is not merged.",
)
@click.option("--speculative", is_flag=True, help="Add prompt lookup, and any MTP layer.")
@click.option("--assistant", metavar="PATH | HUB_ID", help="Add that too, and this draft model.")
@click.option("--target", multiple=True, metavar="GPU", help="May be repeated. [default: h100]")
def init(
    model: str | None,
    revision: str | None,
    tp: int | None,
    dtype: str | None,
    trains: bool,
    fallbacks: bool,
    paged: bool,
    lora_rank: int | None,
    speculative: bool,
    assistant: str | None,
    target: tuple[str, ...],
) -> None:
    """Write a kgen.toml here: a commented starter, or the kernels of a model."""
    starter.require_no_manifest(Path.cwd())
    in_the_loop = (paged, lora_rank, speculative, assistant)
    if model is None and any((revision, tp, dtype, trains, fallbacks, *in_the_loop)):
        raise KgenError("all options but --target are for a --model; name one")
    if trains and (tp or 1) > 1:
        raise KgenError("--training is not for --tp; DDP and FSDP2 need no other kernels")
    if (speculative or assistant) and (tp or 1) > 1:
        raise KgenError("--speculative and --assistant are not for --tp")
    if model is None:
        path = starter.write_manifest(Path.cwd(), starter.EXAMPLE, target)
    else:
        drafter = config.read(assistant, dtype) if assistant else None
        options = (tp or 1, trains, fallbacks, paged, lora_rank, speculative, drafter)
        entries, architectures, left, missing = _plan(model, dtype, revision, *options)
        path = starter.write_manifest(Path.cwd(), entries, target, architectures)
        if left:
            click.echo(f"left without kernels: {', '.join(left)}")
        for section in missing:
            click.echo(section)
    click.echo(f"wrote {common.shown(path)}; next: kgen render && kgen verify")


def _plan(
    source: str, dtype: str | None, revision: str | None, ranks: int, trains: bool, *others: Any
) -> tuple[Sequence[starter.Entry], Sequence[str], Sequence[str], Sequence[str]]:
    """The entries, the architectures, what gets no kernel, and the classes without a part."""
    # A checkout of a protein model may have its name, but no config.json.
    protein = None if files.exists(Path(source, "config.json")) else proteins.named(source, dtype)
    if protein is not None and revision:
        raise KgenError(f"--revision is not for {source}")
    if protein is None:
        document = config.read(source, dtype, revision)
        if (protein := proteins.configured(document)) is None:
            from kgen.planner import kernels  # it needs torch

            return kernels.plan(document, Path.cwd(), kernels.Options(ranks, trains, *others))
    if ranks > 1 or any(others[1:]):
        raise KgenError(f"--tp, --paged, --lora and --speculative are not for {source}")
    return proteins.entries(protein, trains), [], [_BEYOND_PAIRS], []


@click.command()
@click.argument("name")
@common.manifest_option
def new(name: str, manifest_path: Path | None) -> None:
    """Start a family of your own, and add it to the manifest."""
    for path in starter.write_family(name, manifest.load(manifest_path)):
        click.echo(f"wrote {common.shown(path)}")
