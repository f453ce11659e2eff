"""The files that get a user started: a first manifest, and a first family of their own."""

import json
import keyword
import re
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from kgen import families
from kgen.codegen import folders, templating
from kgen.kit import files
from kgen.kit.errors import KgenError, quote, within
from kgen.specs import manifest, spec
from kgen.specs.manifest import Manifest

_STARTER = folders.TEMPLATES / "starter"


@dataclass(frozen=True)
class Entry:
    comment: str
    keys: Mapping[str, object]

    def as_toml(self, table: str = "kernel") -> str:
        pairs = "".join(f"{key} = {json.dumps(value)}\n" for key, value in self.keys.items())
        comment = textwrap.fill(self.comment, 100, initial_indent="# ", subsequent_indent="# ")
        return f"\n{comment}\n[[{table}]]\n{pairs}"


EXAMPLE: Sequence[Entry] = (
    Entry(
        "A list renders one file for each value.",
        {"family": "rmsnorm", "hidden_size": [2048, 4096], "dtype": "bfloat16"},
    ),
)


def require_no_manifest(folder: Path) -> None:
    existing = manifest.find(folder)
    if existing is not None and existing.parent == folder:
        raise KgenError(f"{existing}: is a manifest already, and is left alone")


def write_manifest(
    folder: Path,
    entries: Sequence[Entry],
    targets: Sequence[str] = (),
    architectures: Sequence[str] | None = None,
) -> Path:
    """With `architectures`, even none, it is a model's and asks for the patcher."""
    path = folder / manifest.FILE_NAME
    files.write_new(path, _manifest_text(entries, targets, architectures))
    return path


def write_family(name: str, settings: Manifest) -> list[Path]:
    if not re.fullmatch(r"[a-z][a-z0-9_]{0,39}", name) or keyword.iskeyword(name):
        raise KgenError(
            f"a family's name needs a small letter, then up to 39 more, digits or underscores; "
            f"got {quote(name)}"
        )
    folder = settings.root / families.PROJECT_FOLDER / name
    if name in families.built_in() or folder.exists():
        raise KgenError(f"there is a family named {name!r} already")

    def personalized(source: str) -> str:
        text = files.read_text(_STARTER / source)
        return text.replace("starter", name).replace("Starter", name.title().replace("_", ""))

    texts = {
        folder / "__init__.py": personalized("__init__.py"),
        folder / "harness.py": personalized("harness.py"),
        folder / f"{name}.py.jinja": personalized("starter.py.jinja"),
    }
    entry = Entry(f"From {families.PROJECT_FOLDER}/{name}.", {"family": name, "width": 1000})
    if settings.path is None:
        texts[settings.root / manifest.FILE_NAME] = _manifest_text([], ()) + entry.as_toml()
    else:
        texts[settings.path] = _with_entry(settings.path, entry)
    files.write_all(texts, durable=True)
    return list(texts)


def _manifest_text(
    entries: Sequence[Entry], targets: Sequence[str], architectures: Sequence[str] | None = None
) -> str:
    with within("--target"):
        gpus = [gpu.name for gpu in spec.parse_targets(",".join(targets or spec.DEFAULT_TARGETS))]
    head = templating.environment().get_template("starter/kgen.toml.jinja")
    text = head.render(format=manifest.FORMAT, targets=gpus, architectures=architectures)
    return text + "".join(entry.as_toml() for entry in entries)


def _with_entry(path: Path, entry: Entry) -> str:
    """The manifest with one more entry at its end, in the line ends that it has."""
    text = files.read_text(path)
    table = "tool.kgen.kernel" if "kgen" in manifest.parse_toml(text).get("tool", {}) else "kernel"
    text += "\n" * (not text.endswith("\n")) + entry.as_toml(table)
    with within(f"{path}: with one more [[{table}]], it"):
        manifest.parse_toml(text)
    return text.replace("\n", "\r\n") if b"\r\n" in path.read_bytes() else text
