"""Chooses each tile: pinned, else the project's tuning, else a shipped one, else the heuristic."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from kgen.codegen import matching, templating
from kgen.codegen.tunings import Tuning, Tunings
from kgen.kit import fields
from kgen.kit.buckets import Bucket, Limit
from kgen.kit.errors import UnfitTileError, within
from kgen.kit.family import Stage
from kgen.kit.targets import PORTABLE, Target
from kgen.specs.spec import Spec


@dataclass(frozen=True)
class Choice:
    limit: Limit
    tile: Any
    origin: Literal["pinned", "tuned", "heuristic"]
    stale: bool = False  # tuned on a template that has changed since


# Stage name -> target name -> one choice for each bucket.
Tables = Mapping[str, Mapping[str, Sequence[Choice]]]


def choose(spec: Spec, project: Tunings) -> Tables:
    return Chooser(spec, matching.Index(project)).tables


class Chooser:
    """One kernel's tiles, and what became of any of the project's tunings that no longer fit."""

    def __init__(self, spec: Spec, project: matching.Index) -> None:
        self._spec = spec
        self._own, self._shipped = project.find(spec), matching.shipped().find(spec)
        known = {*spec.family.optional_stages, *(stage.name for stage in spec.stages)}
        self.warnings = [
            f"tunings of the stage {name} are not used, since there is no such stage any more"
            for name in sorted({t.stage for t in self._own} - known)
        ]
        with within(spec.name):
            self.tables: Tables = {
                stage.name: {target.name: self._row(stage, target) for target in spec.all_targets}
                for stage in spec.stages
            }

    def _row(self, stage: Stage[Any], target: Target) -> list[Choice]:
        own = matching.by_bucket(self._own, stage, target.name, self.warnings)
        shipped = matching.by_bucket(self._shipped, stage, target.name, [])
        return [
            self._choose(stage, target, bucket, own.get(bucket) or shipped.get(bucket))
            for bucket in stage.buckets
        ]

    def _choose(
        self, stage: Stage[Any], target: Target, bucket: Bucket, tuning: Tuning | None
    ) -> Choice:
        choice = tuning and self._tuned(stage, target, bucket, tuning)
        choice = choice or Choice(bucket.limit, stage.heuristic(target, bucket), "heuristic")
        if pins := self._spec.pins_for(stage, target):
            pinned = stage.pinned(choice.tile, pins, target)
            choice = dataclasses.replace(choice, tile=pinned, origin="pinned")
        if reason := stage.why_invalid(choice.tile, target):
            tile = f"{describe(choice.tile)} ({choice.origin})"
            raise UnfitTileError(f"tile: {tile} does not fit {target.name}: {reason}")
        return choice

    def _tuned(
        self, stage: Stage[Any], target: Target, bucket: Bucket, tuning: Tuning
    ) -> Choice | None:
        declared = fields.fields_of(stage.tile_type)
        names, what = declared.keys(), f"{stage.name} on {target.name}"
        with within(f"the stored tuning for {target.name}"):
            stored = {name: field.default for name, field in declared.items() if field.quiet}
            stored |= fields.respelled(stage.tile_type, tuning.tile)
            for name in sorted(stored.keys() - names):
                self.warnings.append(f"a tuning of {what} sets {name}, which tiles no longer have")
            # The heuristic supplies any field that the tile has gained since it was tuned.
            if names - stored.keys():
                stored = fields.values_of(stage.heuristic(target, bucket)) | stored
            tile = fields.parse(stage.tile_type, {name: stored[name] for name in names})
        if not stage.offers_cublas(target, bucket):  # another kernel with this key chose it
            tile = without_cublas(tile)
        if reason := stage.why_invalid(tile, target):
            self.warnings.append(f"the tuning {describe(tile)} of {what} is not used: {reason}")
            return None
        stale = tuning.template != templating.kernel_hash(self._spec.family, stage)
        return Choice(bucket.limit, tile, "tuned", stale)


def calls_cublas(tile: Any) -> bool:
    return getattr(tile, "cublas", False)


def without_cublas(tile: Any) -> Any:
    """The Triton tile in its other fields."""
    return dataclasses.replace(tile, cublas=False) if calls_cublas(tile) else tile


def is_untuned(tables: Tables) -> bool:
    """Whether the heuristic chose for a named GPU. Portable tiles are never tuned."""
    rows = (row for table in tables.values() for gpu, row in table.items() if gpu != PORTABLE.name)
    return any(choice.origin == "heuristic" for row in rows for choice in row)


def is_stale(tables: Tables) -> bool:
    return any(c.stale for table in tables.values() for row in table.values() for c in row)


def table_name(spec: Spec, stage: Stage[Any]) -> str:
    """The constant that holds a stage's tiles in the generated file."""
    forward = [each.name for each in spec.stages if not each.backward]
    return "TILES" if forward == [stage.name] else f"{stage.name.upper()}_TILES"


def describe(tile: Any) -> str:
    """A tile as `--tile` takes it."""
    return ",".join(f"{name}={str(v).lower()}" for name, v in fields.stated(tile).items())
