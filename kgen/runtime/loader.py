"""Imports generated source, and steers which of its tiles a call takes."""

import ast
import hashlib
import itertools
import linecache
import math
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from types import ModuleType
from unittest import mock

from kgen.codegen import tiles
from kgen.kit import files
from kgen.kit.buckets import Size
from kgen.kit.targets import Target
from kgen.specs.spec import Spec
from kgen.workspace import assembly

_serial = itertools.count()
_loading = threading.Lock()


def load_file(path: Path) -> ModuleType:
    return load_source(files.read_text(path), str(path.absolute()))


def load_source(
    source: str,
    file_name: str | None = None,
    name: str | None = None,
    tree: ast.Module | None = None,
) -> ModuleType:
    """A new module from exactly this text, or from a `tree` that was made of it.

    Python's bytecode cache and `linecache`, from which Triton reads kernels, both trust a file's
    size and time, so either could serve an older version of a file that was just edited.
    """
    module = ModuleType(name or f"kgen_loaded_{next(_serial)}")
    module.__file__ = file_name or f"{module.__name__}.py"
    lines = source.splitlines(keepends=True)
    if name is None:  # operators are named for the text, and this copy must have its own
        lines.append(f"\n# {module.__name__}\n")
    linecache.cache[module.__file__] = (len(source), None, lines, module.__file__)
    for path in assembly.shared_files(source, Path(module.__file__)):
        linecache.cache.pop(str(path), None)
    sys.modules[module.__name__] = module
    try:
        exec(compile(tree or source, module.__file__, "exec"), module.__dict__)
    except BaseException:
        del sys.modules[module.__name__]
        raise
    return module


def load_once(source: str, file_name: str) -> ModuleType:
    """The one module for this text and its shared files'. Operators are named as on an import."""
    # Triton may read a shared file again much later, so a module serves only its own folder.
    paths = assembly.shared_files(source, Path(file_name))
    shared = (f"{path}{files.read_text(path)}" for path in paths)
    name = f"kgen_{content_hash(source + ''.join(shared))}"
    with _loading:
        _mend_if_interpreting()
        return sys.modules.get(name) or load_source(source, file_name, name)


def _mend_if_interpreting() -> None:
    """Bounds stay unchecked, since the user's own kernels may follow pointers that they load."""
    import triton

    if triton.knobs.runtime.interpret:
        from kgen.runtime import interpreter

        interpreter.mend(check_bounds=False)


def content_hash(source: str) -> str:
    return hashlib.sha256(source.encode()).hexdigest()[:16]


def bucket_limits(module: ModuleType, spec: Spec, target: Target) -> list[Size]:
    """The sizes after which any stage of this file changes its tile."""
    rows = [getattr(module, tiles.table_name(spec, stage))[target.name] for stage in spec.stages]
    buckets = [bucket for row in rows if isinstance(row, list) for bucket in row]
    return sorted({limit for limit, _ in buckets if limit != math.inf})


@contextmanager
def steered(module: ModuleType, target: Target, as_size: Size | None = None) -> Iterator[None]:
    """Make calls take the target's tiles whatever the device, and those for `as_size` if given."""
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(module, "_target", lambda device: target.name))
        for name in ("_pick", "_pick_along") if as_size is not None else ():
            if pick := getattr(module, name, None):
                steer = partial(lambda pick, buckets, _: pick(buckets, as_size), pick)
                stack.enter_context(mock.patch.object(module, name, steer))
        yield
