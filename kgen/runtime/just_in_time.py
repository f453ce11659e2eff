"""`kgen.jit`: a kernel as a module, without a manifest entry or a file to commit."""

import contextlib
import os
import warnings
from pathlib import Path
from types import ModuleType
from typing import Any

from kgen.kit import files, targets
from kgen.kit.errors import KgenError
from kgen.runtime import loader
from kgen.specs import manifest, spec
from kgen.workspace import project

_modules: dict[object, ModuleType] = {}


def jit(family: str, /, **parameters: Any) -> ModuleType:
    """The module that `kgen render` would write for this entry of a manifest.

    It uses the tunings of the project around the current folder, as they are at the first call.
    Unless `targets` says otherwise, it also holds tiles for this machine's GPU.
    """
    key = (family, repr(parameters))
    if key not in _modules:
        _modules[key] = _build(family, parameters)
    return _modules[key]


def cache_folder() -> Path:
    if named := os.environ.get("KGEN_CACHE_DIR"):
        return Path(named)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "kgen"


def _build(family: str, parameters: dict[str, Any]) -> ModuleType:
    settings = manifest.load()
    gpus = [*settings.targets, *_present_gpus()]
    kernel = spec.parse({**parameters, "family": family}, gpus, settings.root)
    rendered = project.render([kernel], settings.tunings)
    if rendered.stale:
        warnings.warn(f"{kernel.name} was tuned on an older template", stacklevel=3)
    for warning in rendered.warnings:
        warnings.warn(warning, stacklevel=3)
    source = rendered.texts[kernel.file_name]
    path = cache_folder() / f"{kernel.name}_{loader.content_hash(source)}.py"
    _store(path, source)
    return loader.load_once(source, str(path))


def _store(path: Path, source: str) -> None:
    """The file is for tracebacks, profilers and `kgen verify`. What runs is always the text just
    rendered, so a damaged or read-only cache can do no harm."""
    with contextlib.suppress(KgenError):
        if files.read_text(path) == source:
            return
    with contextlib.suppress(KgenError):
        files.write_all({path: source})


def _present_gpus() -> list[str]:
    import torch

    names = []
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        architecture = f"sm_{gpu.major}{gpu.minor}"
        if torch.version.hip:
            architecture = gpu.gcnArchName.split(":")[0]
        if target := targets.with_architecture(architecture):
            names.append(target.name)
    return names
