"""What a generated file holds, read from its text without running it."""

import ast
from collections.abc import Iterator
from pathlib import Path

from kgen.workspace import assembly


class Source:
    def __init__(self, path: Path) -> None:
        try:
            self._tree = ast.parse(assembly.read(path).text)
        except (SyntaxError, ValueError, RecursionError, MemoryError):  # importing it will say why
            self._tree = ast.Module([], [])

    @property
    def tile_keys(self) -> set[str]:
        """The GPUs that any table has tiles for."""
        return {
            str(key.value)
            for node in self._tree.body
            if isinstance(node, ast.Assign) and isinstance(node.value, ast.Dict)
            if ast.unparse(node.targets[0]).endswith("TILES")
            for key in node.value.keys
            if isinstance(key, ast.Constant)
        }

    @property
    def kernels(self) -> set[str]:
        """The device functions that no other one calls."""
        functions = [node for node in self._tree.body if is_device_function(node)]
        called = {n.id for each in functions for n in ast.walk(each) if isinstance(n, ast.Name)}
        return {getattr(function, "name", "") for function in functions} - called

    @property
    def gluon_kernels(self) -> set[str]:
        names = (getattr(node, "name", "") for node in self._tree.body if is_gluon_function(node))
        return self.kernels.intersection(names)

    def statements(self, with_kernels: bool) -> set[int]:
        """The first line of each statement within a function. Nothing traces those in Gluon."""
        is_left_out = is_gluon_function if with_kernels else is_device_function
        nodes = [node for node in self._tree.body if not is_left_out(node)]
        blocks = (block for node in nodes for block in function_blocks(node))
        return {each.lineno for block in blocks for each in block if not is_docstring(each)}


def is_device_function(node: ast.AST) -> bool:
    return _is_decorated(node, "triton.jit") or is_gluon_function(node)


def is_gluon_function(node: ast.AST) -> bool:
    return _is_decorated(node, "gluon.jit")


def _is_decorated(node: ast.AST, name: str) -> bool:
    decorators = node.decorator_list if isinstance(node, ast.FunctionDef) else []
    return any(ast.unparse(decorator).startswith(name) for decorator in decorators)


def is_docstring(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def function_blocks(node: ast.AST, in_function: bool = False) -> Iterator[list[ast.stmt]]:
    """Each list of statements that lies within a function, the innermost first."""
    in_function = in_function or isinstance(node, ast.FunctionDef)
    for child in list(ast.iter_child_nodes(node)):
        if not isinstance(child, ast.expr):
            yield from function_blocks(child, in_function)
    for field in ("body", "orelse", "finalbody") if in_function else ():
        if block := getattr(node, field, None):
            yield block
