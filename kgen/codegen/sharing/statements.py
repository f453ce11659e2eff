"""A Python file as its top-level statements, each with its comments and the names that it needs."""

import ast
import symtable
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache

from kgen.codegen import names
from kgen.codegen.sharing import imports
from kgen.codegen.sharing.imports import Import


@dataclass(frozen=True, eq=False)
class Statement:
    node: ast.stmt
    line: int  # where `text` starts
    text: str  # with the blank lines and comments above it, and a last newline

    @property
    def is_definition(self) -> bool:
        return isinstance(self.node, names.DEFINITIONS)

    @property
    def is_class(self) -> bool:
        return isinstance(self.node, ast.ClassDef)

    @cached_property
    def defined(self) -> frozenset[str]:
        if isinstance(self.node, names.DEFINITIONS):
            return frozenset([self.node.name])
        return names.of_statements([self.node]).defined

    @cached_property
    def used(self) -> frozenset[str]:
        """Globals only, as a linter counts them."""
        return _globals_of(self.text if self.is_definition else ast.unparse(self.node))

    @cached_property
    def used_on_import(self) -> frozenset[str]:
        """Those outside any function's body, as in a decorator or an annotation."""
        return self.used.intersection(_names_outside_functions(self.node))


@dataclass(frozen=True)
class File:
    head: str  # the header and the docstring
    imports: tuple[Import, ...]
    body: tuple[Statement, ...]


def parse(text: str, file_name: str = "") -> File:
    tree, lines = ast.parse(text, file_name), text.removesuffix("\n").split("\n")
    nodes, end = tree.body, 0
    if ast.get_docstring(tree) is not None:
        nodes, end = nodes[1:], nodes[0].end_lineno or 0
    else:
        end = next((at for at, line in enumerate(lines) if not line.startswith("#")), len(lines))
    head, found, body = _joined(lines[:end]), list[Import](), list[Statement]()
    for node in nodes:
        start, end = end, _end_of_comments(lines, node.end_lineno or 0)
        if isinstance(node, ast.Import | ast.ImportFrom) and not body:
            found += imports.of(node)
        else:
            body.append(Statement(node, start + 1, _joined(lines[start:end])))
    return File(head, tuple(found), tuple(body))


def used_by(statements: Iterable[Statement]) -> frozenset[str]:
    return frozenset().union(*(each.used for each in statements))


def defined_by(statements: Iterable[Statement]) -> frozenset[str]:
    return frozenset().union(*(each.defined for each in statements))


@lru_cache(1024)  # most definitions are in many of a folder's files
def _globals_of(code: str) -> frozenset[str]:
    scopes = [symtable.symtable(code, "", "exec")]
    for scope in scopes:
        scopes += scope.get_children()
    symbols = (symbol for scope in scopes for symbol in scope.get_symbols())
    return frozenset(s.get_name() for s in symbols if s.is_referenced() and s.is_global())


def _joined(lines: list[str]) -> str:
    return "".join(f"{line}\n" for line in lines)


def _end_of_comments(lines: list[str], end: int) -> int:
    """Comments that touch a statement and no later one belong to it, like `# fmt: on`."""
    after = end
    while after < len(lines) and lines[after].lstrip().startswith("#"):
        after += 1
    return end if after < len(lines) and lines[after].strip() else after


def _names_outside_functions(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Name):
        yield node.id
    is_function = isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
    for child in ast.iter_child_nodes(node):
        if not (is_function and isinstance(child, ast.stmt)):
            yield from _names_outside_functions(child)
