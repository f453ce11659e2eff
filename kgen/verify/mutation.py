"""Breaks any family's file in small ways, to show what its verification would miss.

It changes device code that a store depends on, forward or backward, and takes checks, conversions
and torch's products out of the host code. Code that is only there for speed, like a prefetch,
has no wrong result to find.
"""

import ast
import dataclasses
import random
import tempfile
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from kgen.verify import slicing
from kgen.verify.job import Options
from kgen.verify.source import is_device_function, is_gluon_function
from kgen.verify.verifier import Verifier
from kgen.workspace.project import Kernel

_OTHER_OPERATOR = {
    ast.Add: "-",
    ast.Sub: "+",
    ast.Mult: "+",
    ast.Div: "*",
    ast.FloorDiv: "%",
    ast.Mod: "//",
    ast.BitAnd: "|",
    ast.BitOr: "&",
}
_OTHER_COMPARISON = {
    ast.Lt: "<=",
    ast.LtE: "<",
    ast.Gt: ">=",
    ast.GtE: ">",
    ast.Eq: "!=",
    ast.NotEq: "==",
}
_MASK_POSITION = {"load": 1, "store": 2}
_CHECKS = (
    *("_check", "_check_writable", "_check_lengths", "_check_real", "increment_version"),
    *("_check_unprepared", "_check_first_derivative"),
)
_CONVERSIONS = ("_dense", "_resolved", "_autocast")
_PRODUCTS = ("_product", "_add_product", "_sum_rows")  # what a backward pass leaves to torch


@dataclass(frozen=True)
class Mutant:
    line: int
    before: str
    after: str
    text: str = dataclasses.field(repr=False)  # of the whole file

    def __str__(self) -> str:
        return f"line {self.line}: {self.before}  ->  {self.after}"


def sample(text: str, count: int, seed: int = 0, unexecuted: Collection[int] = ()) -> list[Mutant]:
    """Lines that never ran are reported as that, so they are not broken too."""
    tree = ast.parse(text)
    changes = [*_in_device_code(tree), *_in_host_code(tree)]
    idle = [
        range(node.lineno, (node.end_lineno or 0) + 1)
        for node in ast.walk(tree)
        if isinstance(node, ast.stmt) and node.lineno in unexecuted
    ]
    changes = [c for c in changes if not any(c[0].lineno in lines for lines in idle)]
    changes.sort(key=lambda change: (change[0].lineno, change[0].col_offset, change[1]))
    chosen = random.Random(seed).sample(changes, min(count, len(changes)))
    return sorted((_mutant(text, *change) for change in chosen), key=lambda mutant: mutant.line)


def survivors(
    verifier: Verifier, kernel: Kernel, mutants: Sequence[Mutant], thorough: bool = False
) -> Iterator[Mutant]:
    with tempfile.TemporaryDirectory() as folder:
        broken = []
        for number, mutant in enumerate(mutants):
            path = Path(folder, str(number), kernel.path.name)
            path.parent.mkdir()
            path.write_text(mutant.text)
            broken.append(Kernel(kernel.spec, path))
        reports = verifier.verify_all(broken, Options(thorough=thorough, fail_fast=True))
        yield from (m for m, report in zip(mutants, reports, strict=True) if report.passed)


Change = tuple[ast.expr | ast.stmt, str]  # a node, and the text to put in its place


def _in_device_code(tree: ast.Module) -> Iterator[Change]:
    functions = [n for n in tree.body if isinstance(n, ast.FunctionDef) and is_device_function(n)]
    # Only a GPU runs Gluon, and there a slip in a barrier would hang it.
    for root in slicing.stored_expressions([n for n in functions if not is_gluon_function(n)]):
        for node in slicing.without_hints(root):
            yield from _slips(node)


def _slips(node: ast.AST) -> Iterator[Change]:
    """A wrong operator, an off-by-one, a dropped mask, step or store, and crossed branches."""
    source = ast.unparse
    if isinstance(node, ast.BinOp) and type(node.op) in _OTHER_OPERATOR:
        yield (
            node,
            f"(({source(node.left)}) {_OTHER_OPERATOR[type(node.op)]} ({source(node.right)}))",
        )
    elif isinstance(node, ast.Compare) and type(node.ops[0]) in _OTHER_COMPARISON:
        other = _OTHER_COMPARISON[type(node.ops[0])]
        yield node, f"(({source(node.left)}) {other} ({source(node.comparators[0])}))"
    elif isinstance(node, ast.Constant) and type(node.value) in (int, float):
        yield node, repr(node.value + 1)  # type: ignore[operator]
    elif isinstance(node, ast.AugAssign) or (
        isinstance(node, ast.Expr) and slicing.callee(node.value) == "store"
    ):
        yield node, "pass"
    elif isinstance(node, ast.Call):
        name, arguments = slicing.callee(node), list(map(source, node.args))
        if name == "where":
            yield node, f"tl.where({arguments[0]}, {arguments[2]}, {arguments[1]})"
        elif len(arguments) > _MASK_POSITION.get(name, len(arguments)):
            yield node, f"{source(node.func)}({', '.join(arguments[: _MASK_POSITION[name]])})"


def _in_host_code(tree: ast.Module) -> Iterator[Change]:
    for node in ast.walk(tree):
        if (isinstance(node, ast.Expr) and slicing.callee(node.value) in _CHECKS + _PRODUCTS) or (
            isinstance(node, ast.Raise) and node.exc and slicing.callee(node.exc) == "_wrong_shape"
        ):
            yield node, "pass"
        elif isinstance(node, ast.Call) and slicing.callee(node) in _CONVERSIONS:
            yield node, ast.unparse(node.args[0])


def _mutant(text: str, node: ast.expr | ast.stmt, new: str) -> Mutant:
    lines = text.encode().splitlines(keepends=True)  # columns count bytes
    first, last = node.lineno - 1, (node.end_lineno or 0) - 1
    changed = lines[first][: node.col_offset] + new.encode() + lines[last][node.end_col_offset :]
    whole = b"".join([*lines[:first], changed, *lines[last + 1 :]]).decode()
    return Mutant(node.lineno, ast.unparse(node), ast.unparse(ast.parse(new)), whole)
