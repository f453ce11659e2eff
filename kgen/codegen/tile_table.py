"""One stage's tiles, as the templates see them."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from kgen.codegen import tiles
from kgen.codegen.tiles import Choice, Tables
from kgen.kit import fields
from kgen.kit.buckets import holds
from kgen.kit.family import Stage
from kgen.specs.spec import Spec


class TileTable:
    def __init__(self, spec: Spec, stage: Stage[Any], tables: Tables) -> None:
        self.name = tiles.table_name(spec, stage)
        self.type_name = self.name.removesuffix("S").title().replace("_", "")
        self.fields = fields.fields_of(stage.tile_type)
        # This flag is a subclass in the file, so that files with and without it share a tile type.
        self.cublas_field = self.fields.pop("cublas", None)
        # And this one is a keyword, since so few tiles set it.
        self.gluon_field = self.fields.pop("gluon", None)
        self.bucketed = len(stage.buckets) > 1
        self.axes = stage.axes
        self.rows = {target: _merge_equal(row) for target, row in tables[stage.name].items()}
        self._used = [choice.tile for row in self.rows.values() for choice in row]
        self.has_cublas = any(map(tiles.calls_cublas, self._used))
        self.type_width = max(len(self.type_name), len("Cublas") * self.has_cublas)

    def type_of(self, choice: Choice) -> str:
        return "Cublas" if tiles.calls_cublas(choice.tile) else self.type_name

    @staticmethod
    def limit(choice: Choice) -> str:
        ends = choice.limit if isinstance(choice.limit, tuple) else (choice.limit,)
        text = ", ".join(str(end or "math.inf") for end in ends)
        return f"({text})" if len(ends) > 1 else text

    @property
    def columns(self) -> "Columns":
        return Columns(list(self.fields), self._used)


class Columns:
    """Aligns the tiles' values under their fields' names, which take two lines."""

    def __init__(self, names: Sequence[str], used: Sequence[Any]) -> None:
        self._widths = {}
        upper_line = lower_line = ""
        for name in names:
            upper, _, lower = name.rpartition("_")
            widest_value = max(len(str(getattr(tile, name))) for tile in used)
            # A heading may start above the space before its column.
            width = self._widths[name] = max(widest_value, len(upper) - 1, len(lower) - 1)
            upper_line += f"{upper:>{width + 1}} "
            lower_line += f"{lower:>{width + 1}} "
        self.headings = upper_line.rstrip(), lower_line.rstrip()

    def line(self, tile: Any) -> str:
        cells = (str(getattr(tile, name)).rjust(width) for name, width in self._widths.items())
        return ", ".join(cells)


def _merge_equal(row: Sequence[Choice]) -> list[Choice]:
    """Neighbouring buckets with one tile become one line of the table."""
    kept = (a for a, b in pairwise(row) if a.tile != b.tile or not holds(b.limit, a.limit))
    return [*kept, row[-1]]
