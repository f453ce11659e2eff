"""One kernel as the user asked for it, validated."""

import keyword
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from kgen import families
from kgen.kit import fields, targets
from kgen.kit.errors import KgenError, quote, unknown, users_code, within
from kgen.kit.family import Family, Stage
from kgen.kit.signature import Signature
from kgen.kit.targets import PORTABLE, Target

DEFAULT_TARGETS = ("h100",)
MAX_NAME_LENGTH = 160
_IMPORTED_BY_KERNELS = {"torch", "triton", "numpy", *sys.stdlib_module_names}


@dataclass(frozen=True)
class Spec:
    family: Family[Any]
    parameters: Any
    name: str
    targets: tuple[Target, ...]
    pins: Mapping[str, Any]  # tile fields that the user fixed, as "field" or "stage.field"

    @cached_property
    def stages(self) -> Sequence[Stage[Any]]:
        return self.family.stages(self.parameters)

    @cached_property
    def signatures(self) -> Sequence[Signature]:
        return self.family.signatures(self.parameters)

    @property
    def file_name(self) -> str:
        return f"{self.name}.py"

    @property
    def all_targets(self) -> tuple[Target, ...]:
        """Every target that the file holds tiles for, the portable one last."""
        return (*(target for target in self.targets if target != PORTABLE), PORTABLE)

    def pins_for(self, stage: Stage[Any], target: Target) -> dict[str, Any]:
        """Pins are meant for the GPUs that the user named, so the portable tiles ignore them."""
        if target not in self.targets:
            return {}
        names = fields.fields_of(stage.tile_type)
        pins = {
            name: self.pins[key]
            for name in names
            for key in (name, f"{stage.name}.{name}")
            if key in self.pins
        }
        # A Gluon kernel would ignore the other fields.
        return {"gluon": False} | pins if pins and "gluon" in names else pins


def parse(
    entry: object, default_targets: object = DEFAULT_TARGETS, root: Path | None = None
) -> Spec:
    """Validate one entry of a manifest, a header or a command line, for the project at `root`."""
    table = fields.normalize_keys(entry)
    if "family" not in table:
        raise KgenError(f"family is required ({', '.join(families.names(root))})")
    family = families.find(table["family"], root)
    with users_code(family.folder):
        return _parse_for(family, table, default_targets)


def _parse_for(family: Family[Any], table: dict[str, Any], default_targets: object) -> Spec:
    declared = fields.fields_of(family.parameters_type)
    table = fields.respelled(family.parameters_type, table)
    fields.normalize_keys(table, [*declared, "family", "name", "targets", "tile"])
    parameters = fields.parse(
        family.parameters_type, {key: value for key, value in table.items() if key in declared}
    )
    with within("name"):
        name = _parse_name(table.get("name", family.default_name(parameters)))
    with within("targets"):
        gpus = parse_targets(table.get("targets", default_targets))
    with within("tile"):
        pins = _parse_pins(table["tile"], family.stages(parameters)) if "tile" in table else {}
    return Spec(family, parameters, name, gpus, pins)


def parse_targets(value: object) -> tuple[Target, ...]:
    names = value if isinstance(value, list | tuple) else str(value).split(",")
    return tuple(dict.fromkeys(map(targets.find, names))) or (PORTABLE,)


def _parse_name(name: object) -> str:
    """A name becomes a file and a module, so only plain identifiers pass."""
    pattern = rf"[A-Za-z]\w{{0,{MAX_NAME_LENGTH - 1}}}"
    if not isinstance(name, str) or not re.fullmatch(pattern, name, re.ASCII):
        raise KgenError(
            f"needs a letter, then letters, digits or underscores, {MAX_NAME_LENGTH} at most; "
            f"got {quote(name)}"
        )
    if keyword.iskeyword(name) or name in _IMPORTED_BY_KERNELS:
        raise KgenError(f"{name!r} is a Python keyword or would hide the module of that name")
    return name


def _parse_pins(table: object, stages: Sequence[Stage[Any]]) -> dict[str, Any]:
    takers: dict[str, list[fields.Field]] = {}
    present_names: dict[str | None, str] = {}
    for stage in stages:
        for name, field in fields.fields_of(stage.tile_type).items():
            present_names[field.formerly] = name
            takers.setdefault(name, []).append(field)
            if len(stages) > 1:
                takers[f"{stage.name}.{name}"] = [field]

    flat: dict[str, Any] = {}
    for key, value in fields.normalize_keys(table).items():
        if isinstance(value, Mapping):  # TOML reads `front.block_m = 64` as a nested table
            flat |= {f"{key}.{name}": v for name, v in fields.normalize_keys(value).items()}
        else:
            flat[key] = value

    pins = {}
    for given, value in sorted(flat.items()):
        stage_name, dot, name = given.rpartition(".")
        key = stage_name + dot + present_names.get(name, name)
        if any(name in each.retired_fields for each in stages if stage_name in ("", each.name)):
            continue
        if key not in takers:
            raise unknown("key", key, takers)
        if key in pins:
            raise KgenError(f"{quote(key)} is given twice")
        with within(key):
            for field in takers[key]:
                pins[key] = field.parse(value)
    return dict(sorted(pins.items()))
