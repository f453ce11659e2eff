"""Specs and tiles to source text. Pure: it reads no GPU, clock or environment."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass, field

from kgen.codegen import linking, matching, sharing, templating, tiles, vendoring
from kgen.codegen.entry import EntryPoints
from kgen.codegen.tile_table import TileTable
from kgen.codegen.tiles import Tables
from kgen.codegen.tunings import Tunings
from kgen.kit import fields
from kgen.kit.dtypes import DType
from kgen.kit.errors import users_code
from kgen.specs import header
from kgen.specs.manifest import Patcher
from kgen.specs.spec import Spec


@dataclass(frozen=True)
class Rendered:
    texts: dict[str, str]  # by file name
    stale: list[str]  # kernels that were tuned on an older template
    untuned: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)  # of tunings that no longer apply as stored


def render_all(specs: Iterable[Spec], project: Tunings, patcher: Patcher | None = None) -> Rendered:
    rendered, index, warnings = Rendered({}, []), matching.Index(project), []
    specs = list(specs)
    for spec in specs:
        with users_code(spec.family.folder):
            chooser = tiles.Chooser(spec, index)
            rendered.texts[spec.file_name] = render(spec, chooser.tables, shares=bool(patcher))
        if tiles.is_stale(chooser.tables):
            rendered.stale.append(spec.name)
        if tiles.is_untuned(chooser.tables):
            rendered.untuned.append(spec.name)
        warnings += [f"{spec.name}: {warning}" for warning in chooser.warnings]
        warnings += [
            f"{spec.family.name} is not tuned by {name}, so the tunings that name it are not used"
            for name in index.unknown_parameters(spec)
        ]
    rendered.warnings.extend(dict.fromkeys(warnings))
    if patcher:
        rendered.texts.update(sharing.share(specs, rendered.texts))
        rendered.texts.update(vendoring.texts(specs, patcher, rendered.texts))
    return rendered


def render(spec: Spec, tables: Tables, shares: bool = False) -> str:
    """A standalone file. With `shares`, it has the header of one that is about to be cut."""
    parameters = fields.values_of(spec.parameters)
    used = {
        stage: [choice.tile for row in table.values() for choice in row]
        for stage, table in tables.items()
    }
    any_pdl = any(getattr(tile, "pdl", False) for stage in used.values() for tile in stage)
    common = {
        "header": header.write(spec, shares),
        "family": spec.family.name,
        "digest": hashlib.sha256(json.dumps(parameters).encode()).hexdigest()[:8],
        "gpus": spec.all_targets[:-1],
        "tables": [TileTable(spec, stage, tables) for stage in spec.stages],
        "entries": EntryPoints(spec),
        "has_bfloat16": DType.BFLOAT16 in parameters.values(),
        "any_pdl": any_pdl,
        "pdl_parameter": ", PDL: tl.constexpr" * any_pdl,
    }
    own = spec.family.template_variables(spec.parameters, used)
    text = templating.fill(spec.family, {**parameters, **own, **common})
    return header.seal(linking.link(text, spec.family))
