"""Where a patch gets its kernels."""

from pathlib import Path
from typing import Any

from kgen.kit import fields, files
from kgen.kit.errors import KgenError, UnfitTileError, within
from kgen.patcher.errors import UnsupportedError
from kgen.patcher.kernels import FREE_PARAMETERS, Found
from kgen.runtime import loader
from kgen.runtime.just_in_time import jit
from kgen.specs import header, manifest, spec
from kgen.specs.spec import Spec


def project_root(folder: Path) -> Path:
    """Where the nearest manifest is, or else the current folder."""
    path = manifest.find(folder.absolute())
    return path.parent if path else Path.cwd()


class JustInTime:
    def __init__(self) -> None:
        self._root = project_root(Path.cwd())

    def find(self, family: str, **parameters: Any) -> Found:
        name = _wanted(family, parameters, self._root).name
        try:
            module = jit(family, **parameters)
        except UnfitTileError as error:
            raise UnsupportedError(f"outside what {family} can do: {error}") from None
        return Found(name, module.run, module)


class Folder:
    """Generated files, known by their headers, whatever their names."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._root = folder, project_root(folder)
        self._paths: dict[str, list[Path]] = {}  # by family
        for path in sorted(folder.glob("*.py")):
            if header.is_generated(text := files.read_text(path)):
                with within(path):
                    self._paths.setdefault(header.family_of(text), []).append(path)
        if not self._paths:
            raise KgenError(f"{folder}: holds no generated files; run `kgen render` first")
        self._known: dict[tuple[object, ...], Path] = {}

    def find(self, family: str, **parameters: Any) -> Found:
        wanted = _wanted(family, parameters, self._root)
        self._known |= {_identity(header.read(p)): p for p in self._paths.pop(family, [])}
        path = self._known.get(_identity(wanted))
        if path is None:
            raise UnsupportedError(f"{self._folder} has no kernel like {wanted.name}")
        text = files.read_text(path)
        module = loader.load_once(text, str(path.absolute()))
        return Found(path.stem, module.run, module, header.format_of(text))


def _wanted(family: str, parameters: dict[str, Any], root: Path) -> Spec:
    try:
        return spec.parse({"family": family, **parameters}, root=root)
    except KgenError as error:
        raise UnsupportedError(f"outside what {family} can do: {error}") from None


def _identity(kernel: Spec) -> tuple[object, ...]:
    values = fields.values_of(kernel.parameters)
    return (kernel.family.name, *(v for name, v in values.items() if name not in FREE_PARAMETERS))
