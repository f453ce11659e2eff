"""Completes a rendered file with the library code that it names, and with its imports."""

import ast
import functools
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kgen.codegen import folders, names
from kgen.codegen.names import Names
from kgen.kit import files
from kgen.kit.family import Family

# Lines of the base template that say where each kind of thing goes.
_IMPORTS_START, _IMPORTS_END = "\n# <imports", ">\n"  # with any further modules in between
_DEVICE_CODE, _HOST_CODE = "# <device library>\n", "# <host library>\n"

_MODULES = ("functools", "hashlib", "linecache", "math", "operator", "re", "threading")
_NAMES = {"collections.abc": ("Callable", "Sequence"), "typing": ("Any", "NamedTuple")}
# Imported by name, since each `torch.` would cost a small call a third of a percent.
_TORCH_NAMES = {
    "torch": ("_C",),
    "torch.autograd": ("forward_ad",),
    "torch.compiler": ("is_dynamo_compiling",),
}
_GLUON = "triton.experimental.gluon"
_GLUON_NAMES = {
    "triton.experimental": ("gluon",),
    _GLUON: ("language as gl",),
    f"{_GLUON}.language.nvidia": ("hopper",),
    f"{_GLUON}.language.nvidia.hopper": ("async_copy", "mbarrier", "tma"),
    f"{_GLUON}.nvidia.hopper": ("TensorDescriptor as GluonDescriptor",),
}


@dataclass(frozen=True)
class _Definition:
    text: str  # with the comment above it
    names: Names
    is_assignment: bool
    is_device_code: bool


def link(text: str, family: Family[Any]) -> str:
    """A file's own definitions come first, so no name in the library can clash with one."""
    own = names.of_file(text)
    needed = _closure(_library(family.folder, tuple(family.libraries)), own)
    device_code = _joined(each for each in needed if each.is_device_code)
    host_code = _joined(each for each in needed if not each.is_device_code)
    text = text.replace(_DEVICE_CODE, device_code and f"{device_code}\n\n\n")
    text = text.replace(_HOST_CODE, f"{host_code}\n")
    return _with_imports(text, [own, *(each.names for each in needed)])


def source(name: str) -> str:
    """One definition of the shared library, for a template that places it itself."""
    return _library(None, ())[name].text


@functools.cache
def library_texts() -> frozenset[str]:
    return frozenset(each.text for each in _library(None, ()).values())


def library_file(wanted: Set[str]) -> str:
    """These definitions of the shared library, with all that they need."""
    needed = _closure(_library(None, ()), Names(frozenset(), frozenset(wanted), frozenset()))
    text = f"{_IMPORTS_START}{_IMPORTS_END}\n\n{_joined(needed)}\n"
    return _with_imports(text, [each.names for each in needed])


def _closure(library: dict[str, _Definition], own: Names) -> list[_Definition]:
    found: set[str] = set()
    wanted: Set[str] = own.used
    while wanted := (library.keys() & wanted) - found - own.defined:
        found |= wanted
        wanted = {name for user in wanted for name in library[user].names.used}
    # One assignment may define several names.
    return list(dict.fromkeys(each for name, each in library.items() if name in found))


def _joined(definitions: Iterable[_Definition]) -> str:
    text, after_assignment = "", False
    for each in definitions:
        text += ("\n" if after_assignment and each.is_assignment else "\n\n\n") + each.text
        after_assignment = each.is_assignment
    return text.lstrip()


def _with_imports(text: str, users: Sequence[Names]) -> str:
    before, marker, rest = text.partition(_IMPORTS_START)
    if not marker:  # a template that does not extend the base writes its own
        return text
    further_modules, _, after = rest.partition(_IMPORTS_END)
    modules = {module for user in users for module in user.dotted.intersection(_MODULES)}
    used = frozenset().union(*(user.used for user in users))
    lines = [
        *(f"import {module}" for module in sorted({*modules, *further_modules.split()})),
        *_imports_by_name(_NAMES, used),
        "",
        *("import torch", "import triton", "import triton.language as tl"),
        *_imports_by_name(_TORCH_NAMES, used),
        *_imports_by_name(_GLUON_NAMES if "gluon" in used else {}, used),
    ]
    return "\n".join([before, *lines, after])


def _imports_by_name(offered: Mapping[str, tuple[str, ...]], used: Set[str]) -> list[str]:
    wanted = {module: [n for n in offered[module] if n.split()[-1] in used] for module in offered}
    return [f"from {module} import {', '.join(each)}" for module, each in wanted.items() if each]


@functools.cache
def _library(own_folder: Path | None, further: tuple[str, ...]) -> dict[str, _Definition]:
    shared = sorted((folders.TEMPLATES / "library").glob("*.py"))
    paths = [*shared, *(folders.locate(name, own_folder) for name in further)]
    return {name: each for path in paths for name, each in _definitions(path).items()}


@functools.cache
def _definitions(path: Path) -> dict[str, _Definition]:
    """By their private names. Any other name is left for the templates' own use."""
    text = files.read_text(path)
    lines, start = text.split("\n"), 0
    found: dict[str, _Definition] = {}
    for node in ast.parse(text, path).body:
        piece, start = "\n".join(lines[start : node.end_lineno]).strip(), node.end_lineno or 0
        decorators = map(ast.unparse, getattr(node, "decorator_list", ()))
        definition = _Definition(
            piece,
            names.of_statements([node]),
            is_assignment=not isinstance(node, names.DEFINITIONS),
            is_device_code=any(each.startswith(("triton.", "gluon.")) for each in decorators),
        )
        found |= {name: definition for name in definition.names.defined if name.startswith("_")}
    return found
