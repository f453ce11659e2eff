"""A file's imports, one name at a time, and laid out again as ruff sorts them."""

import ast
import itertools
import sys
from collections.abc import Iterable
from typing import NamedTuple


class Import(NamedTuple):
    source: str  # the module after `from`, if any
    name: str
    alias: str = ""

    @property
    def binds(self) -> str:
        return self.alias or self.name.partition(".")[0]


def of(node: ast.Import | ast.ImportFrom) -> list[Import]:
    source = "." * node.level + (node.module or "") if isinstance(node, ast.ImportFrom) else ""
    return [Import(source, each.name, each.asname or "") for each in node.names]


def text(imports: Iterable[Import]) -> str:
    """Each section of them after a blank line."""
    sections = itertools.groupby(sorted(set(imports), key=_order), _section)
    return "".join("\n" + "".join(_lines(section)) for _, section in sections)


def _section(each: Import) -> int:
    package = (each.source or each.name).partition(".")[0]
    return 0 if package == "__future__" else 1 if package in sys.stdlib_module_names else 2


def _order(each: Import) -> tuple[object, ...]:
    """Among the names of one module, constants come before classes, and those before the rest."""
    kind = (not each.name.isupper(), not each.name[0].isupper()) if each.source else ()
    return (_section(each), each.source.lower(), kind, each.name.lower(), each)


def _lines(section: Iterable[Import]) -> Iterable[str]:
    def line_of(each: Import) -> object:
        return each.source if each.source and not each.alias else each

    for _, line in itertools.groupby(section, line_of):
        together = list(line)
        names = ", ".join(each.name + f" as {each.alias}" * bool(each.alias) for each in together)
        source = together[0].source
        yield f"from {source} import {names}\n" if source else f"import {names}\n"
