"""Which names a piece of Python defines, and which it uses."""

import ast
import functools
from collections.abc import Iterable
from dataclasses import dataclass

DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


@dataclass(frozen=True)
class Names:
    defined: frozenset[str]  # at the top level
    used: frozenset[str]
    dotted: frozenset[str]  # those used with an attribute, as a module is


def of_statements(statements: Iterable[ast.stmt]) -> Names:
    defined, used, dotted = set(), set(), set()
    for statement in statements:
        if isinstance(statement, DEFINITIONS):
            defined.add(statement.name)
        for node in ast.walk(statement):
            match node:
                case ast.Name(name, ast.Load()):
                    used.add(name)
                case ast.Name(name, ast.Store()) if not isinstance(statement, DEFINITIONS):
                    defined.add(name)
                case ast.Attribute(ast.Name(name)):
                    dotted.add(name)
    return Names(frozenset(defined), frozenset(used), frozenset(dotted))


def of_file(text: str) -> Names:
    """Parsing takes longer than rendering, so a function that files share is parsed only once."""
    try:
        pieces = [_of_piece(piece) for piece in text.split("\n\n\n")]
    except SyntaxError:  # two blank lines stood within a string or a function
        return of_statements(ast.parse(text).body)
    return Names(
        frozenset().union(*(piece.defined for piece in pieces)),
        frozenset().union(*(piece.used for piece in pieces)),
        frozenset().union(*(piece.dotted for piece in pieces)),
    )


@functools.lru_cache(maxsize=4096)
def _of_piece(text: str) -> Names:
    return of_statements(ast.parse(text).body)
