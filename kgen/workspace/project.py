"""A project's generated files: which ones a command names, and bringing them up to date."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kgen import families
from kgen.codegen import tunings
from kgen.codegen.render import Rendered, render_all
from kgen.kit import files
from kgen.kit.errors import KgenError, unknown
from kgen.specs import header
from kgen.specs.manifest import FILE_NAME, Manifest, Patcher, load
from kgen.specs.spec import Spec
from kgen.workspace import assembly, output


@dataclass(frozen=True)
class Kernel:
    spec: Spec
    path: Path


def render(specs: Sequence[Spec], store: Path, patcher: Patcher | None = None) -> Rendered:
    """With the tunings in `store`. Only a project can tell which of their families exist."""
    stored = tunings.read(store)
    rendered = render_all(specs, stored, patcher)
    roots = [families.project_root(start) for start in (store.parent, Path.cwd())]
    roots += [spec.family.folder.parents[1] for spec in specs if spec.family.folder]
    known = {name for root in set(roots) for name in families.names(root)}
    rendered.warnings.extend(tunings.of_unknown_families(stored, known))
    return rendered


def update(
    specs: Sequence[Spec],
    folder: Path,
    store: Path,
    notify: output.Notify = output.silently,
    patcher: Patcher | None = None,
) -> tuple[Rendered, list[Path]]:
    """Render into the folder with the tunings in `store`. Also returns the files that changed."""
    written: dict[Path, None] = {}
    while True:
        used = tunings.read(store)
        rendered = render(specs, store, patcher)
        if patcher:
            output.detach(folder, rendered.texts, notify)
        written |= dict.fromkeys(output.write(folder, rendered.texts, notify))
        # A tuner may have saved and rendered meanwhile, and we may just have undone that.
        if tunings.read(store) == used:
            return rendered, list(written)


def shares_files(manifest: Manifest, kernel: Kernel) -> bool:
    """Whether this is a kernel of a model's folder, which is only ever rendered as a whole."""
    is_in_place = os.path.realpath(kernel.path) == os.path.realpath(
        manifest.out / kernel.spec.file_name
    )
    return bool(manifest.patcher) and is_in_place and kernel.spec in manifest.specs


def require_manifest(manifest: Manifest) -> None:
    if manifest.path is None:
        raise KgenError(
            f"no {FILE_NAME} or [tool.kgen] in this folder or above; write one, or name a kernel"
        )


def _is_path(name: str) -> bool:
    return name.endswith(".py") or "/" in name


def select(manifest: Manifest, names: Sequence[str]) -> list[Kernel]:
    """Kernels by name or by file, or all of the manifest's. Their files need not exist yet."""
    listed = {spec.name: Kernel(spec, manifest.out / spec.file_name) for spec in manifest.specs}
    if not names:
        require_manifest(manifest)
        if not listed:
            raise KgenError(f"{manifest.path}: lists no kernels")
        return list(listed.values())

    kernels = []
    for name in dict.fromkeys(names):
        path = Path(name) if _is_path(name) else manifest.out / f"{name}.py"
        if name in listed:
            kernels.append(listed[name])
        elif _is_path(name) or path.is_file():
            kernels.append(Kernel(header.read(path, manifest.root), path))
        else:
            require_manifest(manifest)
            raise unknown("kernel", name, listed)
    return kernels


def select_on_disk(manifest_path: Path | None, names: Sequence[str]) -> list[Kernel]:
    """Kernels as their files describe them. Files that are named by path need no manifest."""
    if names and all(map(_is_path, names)) and manifest_path is None:
        return [Kernel(header.read(Path(name)), Path(name)) for name in dict.fromkeys(names)]
    manifest = load(manifest_path)
    return [_on_disk(kernel, manifest.root) for kernel in select(manifest, names)]


def stale(manifest: Manifest, kernels: Sequence[Kernel]) -> list[Kernel]:
    """Those that the manifest lists, but would now render to another text."""
    listed = {os.path.realpath(manifest.out / spec.file_name): spec for spec in manifest.specs}
    found = [(k, spec) for k in kernels if (spec := listed.get(os.path.realpath(k.path)))]
    specs = manifest.specs if manifest.patcher and found else [spec for _, spec in found]
    texts = render_all(specs, tunings.read(manifest.tunings), manifest.patcher).texts

    def is_stale(path: Path, name: str) -> bool:
        if not files.exists(path) or (text := files.read_text(path)) != texts[name]:
            return True
        shared = assembly.shared_files(text, path)
        return any(is_stale(each, each.relative_to(path.parent).as_posix()) for each in shared)

    return [k for k, spec in found if is_stale(k.path, spec.file_name)]


def _on_disk(kernel: Kernel, root: Path) -> Kernel:
    if not files.exists(kernel.path):
        raise KgenError(f"{kernel.path}: does not exist; run `kgen render` first")
    found = header.read(kernel.path, root)
    if (found.family, found.parameters) != (kernel.spec.family, kernel.spec.parameters):
        raise KgenError(f"{kernel.path}: was rendered from other parameters; run `kgen render`")
    return Kernel(found, kernel.path)
