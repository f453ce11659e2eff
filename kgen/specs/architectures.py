"""Finds the files that describe architectures: kgen's, and those in `kgen_architectures`."""

from pathlib import Path

from kgen import patcher
from kgen.kit.errors import KgenError

PROJECT_FOLDER = "kgen_architectures"
BUILT_IN = Path(patcher.__file__).parent / "architectures"


def paths(root: Path | None) -> dict[str, Path]:
    """By name. Those of the project at `root` come last, and hide built-in ones of their names."""
    found = {path.stem: path for path in sorted(BUILT_IN.glob("[!_]*.py")) if path.stem != "common"}
    for path in sorted(root.glob(f"{PROJECT_FOLDER}/[!_.]*.py")) if root else ():
        if not path.stem.isidentifier() or path.stem == "common":
            raise KgenError(f"{path}: needs a name that Python can import, other than common.py")
        found.pop(path.stem, None)
        found[path.stem] = path
    return found
