"""Notes which kernels and which lines of a file the checks come to."""

import ast
import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

from triton.runtime import interpreter
from triton.runtime.jit import KernelInterface

from kgen.runtime import loader
from kgen.verify import source
from kgen.verify.job import Reached
from kgen.workspace import assembly

# Marked code adds its line numbers here. A tracing function would halve the interpreter's speed.
LINES: set[int] = set()
_IMPORT = f"from {__name__} import LINES as __lines__"


def load_marked(path: Path) -> ModuleType:
    """The file's module, each of whose statements first notes its line."""
    text, name, _ = assembly.read(path)
    return loader.load_source(text, name, tree=_marked_tree(text, str(path)))


@functools.lru_cache(maxsize=1)  # a file is loaded afresh for many of its checks
def _marked_tree(text: str, file_name: str) -> ast.Module:
    tree = ast.parse(text, file_name)
    for node in tree.body:
        if not source.is_device_function(node):
            _mark(node)
    futures = sum(getattr(node, "module", None) == "__future__" for node in tree.body)
    tree.body.insert(futures + bool(ast.get_docstring(tree)), ast.parse(_IMPORT).body[0])
    return tree


@contextmanager
def watching(module: ModuleType) -> Iterator[set[str]]:
    """Collects the names of the kernels that are launched, and marks those that are interpreted."""
    launched: set[str] = set()
    subscript, launch = KernelInterface.__getitem__, getattr(module, "_launch", None)
    transform = interpreter.FunctionRewriter._transform_ast

    def through_triton(kernel: Any, grid: Any) -> Any:
        launched.add(kernel.fn.__name__)
        return subscript(kernel, grid)

    def directly(kernel: Any, *arguments: Any, **keywords: Any) -> Any:
        launched.add(kernel.fn.__name__)
        return launch and launch(kernel, *arguments, **keywords)

    def marked(rewriter: Any, text: str) -> ast.AST:
        tree: ast.AST = transform(rewriter, text)
        if "__lines__" in rewriter.fn.__globals__:
            _mark(tree)
        return tree

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(KernelInterface, "__getitem__", through_triton))
        stack.enter_context(
            mock.patch.object(interpreter.FunctionRewriter, "_transform_ast", marked)
        )
        if launch:
            stack.enter_context(mock.patch.object(module, "_launch", directly))
        yield launched


def collect(launched: set[str]) -> Reached:
    reached = Reached(frozenset(launched), frozenset(LINES))
    LINES.clear()
    return reached


def _mark(node: ast.AST) -> None:
    for block in source.function_blocks(node):
        marked = []
        for statement in block:
            if not source.is_docstring(statement):
                note = ast.parse(f"__lines__.add({statement.lineno})").body[0]
                marked.append(ast.increment_lineno(note, statement.lineno - 1))
            marked.append(statement)
        block[:] = marked
