"""Where a patch gets its kernels."""

from pathlib import Path
from typing import Any

from kgen.kit import fields, files
from kgen.kit.errors import KgenError
from kgen.patcher.guard import UnsupportedError
from kgen.patcher.kernels import FREE_PARAMETERS, Found, Source
from kgen.runtime import loader
from kgen.runtime.just_in_time import jit
from kgen.specs import header, spec
from kgen.specs.spec import Spec

__all__ = ["Folder", "Found", "JustInTime", "Source"]


class JustInTime:
    def find(self, family: str, **parameters: Any) -> Found:
        name, module = _wanted(family, parameters).name, jit(family, **parameters)
        return Found(name, module.run, module)


class Folder:
    """Generated files, known by their headers, whatever their names."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        paths = [p for p in sorted(folder.glob("*.py")) if header.is_generated(files.read_text(p))]
        if not paths:
            raise KgenError(f"{folder}: holds no generated files; run `kgen render` first")
        self._paths = {_identity(header.read(path)): path for path in paths}

    def find(self, family: str, **parameters: Any) -> Found:
        wanted = _wanted(family, parameters)
        path = self._paths.get(_identity(wanted))
        if path is None:
            raise UnsupportedError(f"{self._folder} has no kernel like {wanted.name}")
        text = files.read_text(path)
        module = loader.load_once(text, str(path.absolute()))
        return Found(path.stem, module.run, module, header.format_of(text))


def _wanted(family: str, parameters: dict[str, Any]) -> Spec:
    try:
        return spec.parse({"family": family, **parameters})
    except KgenError as error:
        raise UnsupportedError(f"outside what {family} can do: {error}") from None


def _identity(kernel: Spec) -> tuple[object, ...]:
    values = fields.values_of(kernel.parameters)
    return (kernel.family.name, *(v for name, v in values.items() if name not in FREE_PARAMETERS))
