"""The loop by which a kernel's file runs its shared files. Stored files have it, so it is fixed."""

import ast
import re
from collections.abc import Sequence

from kgen.codegen.sharing.imports import Import
from kgen.kit.formatting import LINE_LENGTH

FOLDER = "shared"
LIBRARY = "library.py"
IMPORT = Import("pathlib", "Path")
VARIABLES = frozenset(("_file", "_path", "_doc"))
LIST_OF_FILES = "_FILES"  # in the library

_LOOP = """\
# These files run as part of this one, since their code reads its sizes and tiles as globals.
for _file in [{}]:
    _path, _doc = Path(__file__).parent / "shared" / _file, __doc__
    exec(compile(_path.read_bytes(), _path, "exec"))
    _FILES.append(str(_path))
    __doc__ = _doc
"""


def loop(file_names: Sequence[str]) -> str:
    items = ", ".join(f'"{name}"' for name in file_names)
    if len(f"for _file in [{items}]:") > LINE_LENGTH:
        items = "\n" + "".join(f'    "{name}",\n' for name in file_names)
    return _LOOP.format(items)


def file_names(node: ast.stmt) -> list[str] | None:
    """Those that a statement runs, if it is that very loop, however it is laid out."""
    if not (isinstance(node, ast.For) and isinstance(node.iter, ast.List)):
        return None
    names = [str(getattr(item, "value", "")) for item in node.iter.elts]
    if not all(re.fullmatch(r"\w+\.py", name) for name in names):
        return None
    return names if ast.dump(node) == ast.dump(ast.parse(loop(names)).body[0]) else None
