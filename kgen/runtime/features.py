"""Imports the patcher's features and architectures, with those of a project's own."""

import functools
import importlib
import sys
from pathlib import Path
from types import ModuleType

from kgen.kit import files
from kgen.kit.errors import KgenError, users_code
from kgen.patcher.features import FEATURES
from kgen.patcher.parts import Part, table_of
from kgen.runtime import loader
from kgen.specs import architectures


def everything(root: Path | None) -> list[ModuleType]:
    return [*built_in(*FEATURES), *described(root).values()]


def built_in(*names: str) -> list[ModuleType]:
    return [importlib.import_module(f"kgen.patcher.{name}") for name in names]


def described(root: Path | None) -> dict[str, ModuleType]:
    """The architectures, by name."""
    return {
        name: built_in(f"architectures.{name}")[0]
        if path.parent == architectures.BUILT_IN
        else _own(path.resolve(), files.read_text(path))
        for name, path in architectures.paths(root).items()
    }


@functools.cache
def _own(path: Path, text: str) -> ModuleType:
    module = ModuleType(f"kgen_architecture_{loader.content_hash(text)}")
    module.__file__, sys.modules[module.__name__] = str(path), module
    with users_code(path.parent):
        exec(compile(text, path, "exec"), vars(module))
    parts = getattr(module, "PARTS", None)
    if not isinstance(parts, dict) or not all(isinstance(each, Part) for each in parts.values()):
        raise KgenError(f"{path}: needs PARTS, a dict from the names of classes to parts")
    try:
        table_of([module])
    except (AttributeError, TypeError):
        raise KgenError(f"{path}: needs MODULE, the name of the Python module of PARTS") from None
    return module
