"""Reads a manifest into validated Specs."""

import itertools
import math
import re
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kgen.kit import files
from kgen.kit.errors import KgenError, quote, unknown, within
from kgen.kit.fields import normalize, normalize_keys, parse_flag
from kgen.specs import architectures, spec
from kgen.specs.spec import Spec

FORMAT = 1
FILE_NAME = "kgen.toml"
MAX_KERNELS = 20_000
MAX_BYTES = 4 * 2**20
DEFAULT_OUT = "generated"
DEFAULT_TUNINGS = "kgen.tunings.json"
PATCHER_PACKAGE = "model"
_KEYS = ("format", "out", "tunings", "targets", "patcher", "architectures", "kernel")


@dataclass(frozen=True)
class Patcher:
    """The package that swaps a folder's kernels into a model."""

    architectures: tuple[Path, ...]
    is_whole: bool = False  # it has every feature, and not only those that the kernels need


@dataclass(frozen=True)
class Manifest:
    path: Path | None  # None where the user has no manifest, and everything is at its default
    out: Path
    tunings: Path
    targets: tuple[str, ...] = spec.DEFAULT_TARGETS
    specs: tuple[Spec, ...] = ()
    patcher: Patcher | None = None

    @property
    def root(self) -> Path:
        return self.path.parent if self.path else Path.cwd()


def find(folder: Path) -> Path | None:
    """The nearest `kgen.toml`, or `pyproject.toml` with a `[tool.kgen]`, from here upward."""
    for parent in (folder, *folder.parents):
        if files.exists(parent / FILE_NAME):
            return parent / FILE_NAME
        pyproject = parent / "pyproject.toml"
        if pyproject.is_file() and _has_kgen_table(pyproject):
            return pyproject
    return None


def load(path: Path | None = None) -> Manifest:
    """The manifest at `path`, else the nearest one, else the defaults for the current folder."""
    path = path or find(Path.cwd())
    if path is None:
        return Manifest(None, Path.cwd() / DEFAULT_OUT, Path.cwd() / DEFAULT_TUNINGS)
    text = files.read_settings(path, MAX_BYTES)
    with within(path):
        table = normalize_keys(_kgen_table(text, path))
        files.check_format(table.get("format", FORMAT), FORMAT)
        normalize_keys(table, _KEYS)
        with within("targets"):
            gpus = spec.parse_targets(table.get("targets", spec.DEFAULT_TARGETS))
        targets = tuple(gpu.name for gpu in gpus)
        specs = _specs(table.get("kernel", []), targets, path.parent)
        with within("patcher"):
            patcher = parse_flag(table.get("patcher", False))
            if patcher and any(each.name.lower() == PATCHER_PACKAGE for each in specs):
                raise KgenError(f"its package would hide the kernel named {PATCHER_PACKAGE!r}")
        return Manifest(
            path,
            out=path.parent / _path(table, "out", DEFAULT_OUT),
            tunings=path.parent / _path(table, "tunings", DEFAULT_TUNINGS),
            targets=targets,
            specs=specs,
            patcher=_patcher(table.get("architectures"), path.parent) if patcher else None,
        )


def parse_toml(text: str) -> dict[str, Any]:
    try:
        document = tomllib.loads(text)
        repr(document)  # refuses an integer of thousands of digits, also one in hexadecimal
    except (ValueError, RecursionError) as error:
        raise KgenError(f"is not valid TOML: {error}") from None
    return document


def _has_kgen_table(pyproject: Path) -> bool:
    text = files.read_text(pyproject)
    try:
        tools = parse_toml(text).get("tool")
        return isinstance(tools, dict) and "kgen" in tools
    except KgenError:  # ours and broken is an error; another tool's is no concern
        return re.search(r"^\s*\[+\s*tool\.kgen\b", text, re.MULTILINE) is not None


def _kgen_table(text: str, path: Path) -> object:
    document = parse_toml(text)
    tools = document.get("tool")
    if isinstance(tools, dict) and "kgen" in tools:
        return tools["kgen"]
    if path.name == "pyproject.toml":
        raise KgenError("has no [tool.kgen] table")
    return document


def _patcher(names: object, root: Path) -> Patcher:
    known = architectures.paths(root)
    if names is None:
        return Patcher(tuple(known.values()), is_whole=True)
    wanted = {normalize(name): name for name in (names if isinstance(names, list) else [names])}
    spelled = {normalize(name): path for name, path in known.items()}
    for name in wanted.keys() - spelled.keys():
        raise unknown("architecture", wanted[name], known)
    return Patcher(tuple(path for name, path in spelled.items() if name in wanted))


def _path(table: dict[str, Any], key: str, default: str) -> str:
    value = table.get(key, default)
    if not isinstance(value, str) or not value or not value.isprintable():
        raise KgenError(f"{key}: needs a path, got {quote(value)}")
    return value.replace("\\", "/")  # as typed on Windows


def _specs(entries: object, targets: tuple[str, ...], root: Path) -> tuple[Spec, ...]:
    if not isinstance(entries, list):
        raise KgenError("kernel: write each entry as [[kernel]], with double brackets")
    grids = []
    for number, entry in enumerate(entries, start=1):
        with within(f"kernel {number}"):
            grids.append(_grid(entry))
    count = sum(math.prod(map(len, grid.values())) for grid in grids)
    if count > MAX_KERNELS:
        raise KgenError(f"expands to {count:,} kernels; the limit is {MAX_KERNELS:,}")

    specs: list[Spec] = []
    owners: dict[str, int] = {}
    for number, grid in enumerate(grids, start=1):
        with within(f"kernel {number}"):
            for entry in _combinations(grid):
                specs.append(spec.parse(entry, targets, root))
                _claim_name(specs[-1].name, number, owners)
    return tuple(specs)


def _grid(entry: object) -> dict[str, list[Any]]:
    """Each key's alternatives: a list renders one file for each of its values."""
    grid = {}
    for key, value in normalize_keys(entry).items():
        grid[key] = value if isinstance(value, list) and key != "targets" else [value]
        if not grid[key]:
            raise KgenError(f"{quote(key)} is an empty list")
    return grid


def _combinations(grid: dict[str, list[Any]]) -> Iterator[dict[str, Any]]:
    for values in itertools.product(*grid.values()):
        yield dict(zip(grid, values, strict=True))


def _claim_name(name: str, number: int, owners: dict[str, int]) -> None:
    folded = name.lower()  # some file systems cannot tell `Norm.py` from `norm.py`
    if owners.get(folded) == number:
        raise KgenError(f"name: its lists give {name!r} twice; drop the name or the repeated value")
    if folded in owners:
        raise KgenError(f"name: {name!r} is already taken by kernel {owners[folded]}")
    owners[folded] = number
