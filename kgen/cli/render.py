"""`kgen render`, with one subcommand for each family."""

from pathlib import Path
from typing import Any

import click

from kgen import families
from kgen.cli import common
from kgen.codegen.render import Rendered
from kgen.kit import fields
from kgen.kit.errors import KgenError, quote
from kgen.kit.family import Family
from kgen.specs import manifest, spec
from kgen.workspace import output, project


def _root(context: click.Context) -> Path | None:
    named: Path | None = context.params.get("manifest_path")
    return named.parent if named else families.project_root(Path.cwd())


class _FamilyCommands(click.Group):
    def list_commands(self, context: click.Context) -> list[str]:
        return families.names(_root(context))

    def get_command(self, context: click.Context, name: str) -> click.Command:
        return _family_command(families.find(name, _root(context)))


@click.group(cls=_FamilyCommands, invoke_without_command=True, subcommand_metavar="[FAMILY ...]")
@common.manifest_option
@click.option("--check", is_flag=True, help="Write nothing; exit 1 if any file is out of date.")
@click.option("--prune", is_flag=True, help="Delete unedited files that the manifest lacks.")
@click.pass_context
def render(context: click.Context, manifest_path: Path | None, check: bool, prune: bool) -> None:
    """Write every kernel in the manifest, or one kernel of FAMILY."""
    if check and prune:
        raise KgenError("--check writes nothing, so it cannot go with --prune")
    if context.invoked_subcommand is not None:
        if check or prune:
            raise KgenError("--check and --prune apply to a whole manifest, not to one kernel")
        return
    settings = manifest.load(manifest_path)
    project.require_manifest(settings)
    folder = Path(common.shown(settings.out))
    if check:
        rendered = project.render(settings.specs, settings.tunings, settings.patcher)
        _check(folder, rendered, bool(settings.patcher))
    else:
        rendered, written = project.update(
            settings.specs, folder, settings.tunings, common.warn, settings.patcher
        )
        _report(folder, rendered, written, prune, bool(settings.patcher))


def _check(folder: Path, rendered: Rendered, patcher: bool) -> None:
    _warn_of_tunings(rendered)
    differences = list(output.differences(folder, rendered.texts))
    if differences:
        orphans = output.orphans(folder, rendered.texts)
        needs_pruning = any(path.parent == folder or not patcher for path in orphans)
        command = "kgen render" + " --prune" * needs_pruning
        click.echo("\n".join([*differences, f"Run `{command}` to mend this."]))
        raise SystemExit(1)
    click.echo(f"{len(rendered.texts)} up to date")


def _report(
    folder: Path, rendered: Rendered, written: list[Path], prune: bool, patcher: bool
) -> None:
    _warn_of_tunings(rendered)
    for path in written:
        click.echo(f"wrote {path}")
    for path in output.clear_subfolders(folder, rendered.texts, common.warn) if patcher else []:
        click.echo(f"removed {path}")
    for path, reason_to_keep in output.unlisted(folder, rendered.texts).items():
        if reason_to_keep:
            common.warn(f"{path} is not in the manifest, but {reason_to_keep}, so it stays")
        elif prune:
            output.remove(path, folder)
            click.echo(f"removed {path}")
        else:
            common.warn(f"{path} is not in the manifest; --prune would delete it")
    _note_untuned(rendered)
    click.echo(f"{len(written)} written, {len(rendered.texts) - len(written)} up to date")


def _warn_of_tunings(rendered: Rendered) -> None:
    for name in rendered.stale:
        common.warn(f"{name} was tuned on an older template; `kgen tune {name}` renews its tiles")
    for warning in rendered.warnings:
        common.warn(warning)


def _note_untuned(rendered: Rendered) -> None:
    if names := rendered.untuned:
        which = (
            f"{names[0]} has" if len(names) == 1 else f"{names[0]} and {len(names) - 1} more have"
        )
        click.echo(f"Note: {which} untuned tiles; on the GPU, run `kgen tune`", err=True)


def _family_command(family: Family[Any]) -> click.Command:
    @click.command(family.name, help=family.summary, params=_parameter_options(family))
    @click.option("--tile", multiple=True, metavar="FIELD=VALUE,...", help="Pin tile fields.")
    @click.option("--target", multiple=True, metavar="GPU", help="May be repeated. [default: h100]")
    @click.option("--name", help="Of the file and the module.")
    @click.option("--out", type=click.Path(path_type=Path, file_okay=False), help="The folder.")
    @common.manifest_option
    @click.pass_context
    def command(
        context: click.Context,
        /,
        tile: tuple[str, ...],
        target: tuple[str, ...],
        out: Path | None,
        manifest_path: Path | None,
        **options: object,
    ) -> None:
        assert context.parent is not None
        settings = manifest.load(manifest_path or context.parent.params["manifest_path"])
        entry = {key: value for key, value in options.items() if value is not None}
        entry |= {"family": family.name, "tile": _parse_pins(tile)}
        kernel = spec.parse(entry, ",".join(target) or settings.targets, _root(context.parent))
        folder = Path(common.shown(out or settings.out))
        rendered, _ = project.update([kernel], folder, settings.tunings, common.warn)
        _warn_of_tunings(rendered)
        _note_untuned(rendered)
        click.echo(folder / kernel.file_name)

    return command


def _parameter_options(family: Family[Any]) -> list[click.Parameter]:
    """Values stay text here, so that options and manifests go through the same parser."""
    options: list[click.Parameter] = []
    for name, field in fields.fields_of(family.parameters_type).items():
        option = name.replace("_", "-")
        if field.is_flag:
            spelling = f"--{option}/--no-{option}"
            options.append(click.Option([spelling], default=None, help=field.help))
        else:
            default = "" if field.default is fields.REQUIRED else "default: "
            text = f"{field.help} [{field.accepts}; {default}{field.default_text}]"
            options.append(click.Option([f"--{option}"], metavar="VALUE", help=text))
    return options


def _parse_pins(options: tuple[str, ...]) -> dict[str, str]:
    pins = {}
    for pair in (pair for option in options for pair in option.split(",")):
        name, equals, value = pair.partition("=")
        if not equals or name in pins:
            raise KgenError(f"tile: needs FIELD=VALUE, once for each field, got {quote(pair)}")
        pins[name] = value
    return pins
