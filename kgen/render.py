"""Specs and tiles to source text. Pure: it reads no GPU, clock or environment."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from kgen import fields, header, templating, tiles
from kgen.errors import users_code
from kgen.family import Stage
from kgen.spec import Spec
from kgen.tiles import Choice, Tables
from kgen.tunings import Tunings


@dataclass(frozen=True)
class Rendered:
    texts: dict[str, str]  # by file name
    stale: list[str]  # kernels that were tuned on an older template


@dataclass(frozen=True)
class TileTable:
    """One stage's tiles, as the templates see them."""

    name: str
    type_name: str
    fields: dict[str, fields.Field]
    bucketed: bool
    rows: dict[str, list[Choice]]  # by target name


def render_all(specs: Iterable[Spec], project: Tunings) -> Rendered:
    rendered = Rendered({}, [])
    for spec in specs:
        with users_code(spec.family.folder):
            tables = tiles.choose(spec, project)
            rendered.texts[spec.file_name] = render(spec, tables)
        if tiles.is_stale(tables):
            rendered.stale.append(spec.name)
    return rendered


def render(spec: Spec, tables: Tables) -> str:
    parameters = fields.values_of(spec.parameters)
    used = {
        stage: [choice.tile for row in table.values() for choice in row]
        for stage, table in tables.items()
    }
    common = {
        "header": header.write(spec),
        "family": spec.family.name,
        "digest": hashlib.sha256(json.dumps(parameters).encode()).hexdigest()[:8],
        "gpus": spec.all_targets[:-1],
        "tables": [_tile_table(spec, stage, tables) for stage in spec.stages],
        "any_pdl": any(getattr(tile, "pdl", False) for stage in used.values() for tile in stage),
    }
    own = spec.family.template_variables(spec.parameters, used)
    return templating.fill(spec.family, {**parameters, **own, **common})


def _tile_table(spec: Spec, stage: Stage[Any], tables: Tables) -> TileTable:
    name = tiles.table_name(spec, stage)
    return TileTable(
        name,
        type_name=name.removesuffix("S").title().replace("_", ""),
        fields=fields.fields_of(stage.tile_type),
        bucketed=len(stage.buckets) > 1,
        rows={target: _merge_equal(row) for target, row in tables[stage.name].items()},
    )


def _merge_equal(row: Sequence[Choice]) -> list[Choice]:
    """Neighbouring buckets with one tile become one line of the table."""
    following = [*(choice.tile for choice in row[1:]), None]
    return [choice for choice, tile in zip(row, following, strict=True) if choice.tile != tile]
