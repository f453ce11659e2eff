"""Compares rendered text with an output folder, and brings the folder up to date."""

import difflib
import hashlib
import os
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path

from kgen.codegen.sharing import including
from kgen.kit import files
from kgen.kit.errors import KgenError
from kgen.specs import header
from kgen.specs.manifest import PATCHER_PACKAGE
from kgen.workspace import assembly

Notify = Callable[[str], None]
_SUBFOLDERS = (PATCHER_PACKAGE, including.FOLDER)


def silently(message: str) -> None:
    """A `Notify` for callers that have no user to tell."""


def write(folder: Path, texts: Mapping[str, str], notify: Notify = silently) -> list[Path]:
    """Write the files that changed, and return them. One foreign file in the way stops all.

    What may hold someone's edits is first copied to a file beside it.
    """
    changed: dict[Path, str] = {}
    copies: dict[Path, bytes] = {}
    messages = []
    for name, text in texts.items():
        path = folder / name
        current = check_ours(path)
        if current == text:
            continue
        changed[path] = text
        if current is not None and (doubt := header.doubt(current)):
            copy, data = _backup(path)
            copies[copy] = data
            messages.append(f"{path} {doubt}; its text is kept in {copy.name}")
    files.write_all({**copies, **changed}, durable=bool(copies))
    for message in messages:
        notify(message)
    return list(changed)


def check_ours(path: Path) -> str | None:
    """The text of a file that kgen may overwrite, or None if there is no file yet."""
    current = _current_text(path)
    if current is not None and not header.is_generated(current):
        raise KgenError(f"{path}: has no kgen header, so it is left alone; move or rename it")
    return current


def differences(folder: Path, texts: Mapping[str, str]) -> Iterator[str]:
    """A report on each changed, missing or orphaned file."""
    for name, text in texts.items():
        path = folder / name
        current = _current_text(path)
        if current is None:
            yield f"missing: {path}"
        elif current != text:
            diff = difflib.unified_diff(
                current.split("\n"), text.split("\n"), "on disk", "rendered", lineterm=""
            )
            yield "\n".join([f"changed: {path}", *diff])
    for path in orphans(folder, texts):
        yield f"orphaned: {path}"


def orphans(folder: Path, expected: Collection[str]) -> list[Path]:
    """Files that nothing asks for any more, and that are exactly as kgen wrote them."""
    return [path for path, doubt in unlisted(folder, expected).items() if doubt is None]


def unlisted(folder: Path, expected: Collection[str]) -> dict[Path, str | None]:
    """The other files with kgen's header, each with the reason to keep it if there is one."""
    paths = sorted(folder.iterdir()) if folder.is_dir() else []
    for name in _SUBFOLDERS:
        if not (folder / name).is_symlink():
            paths += sorted((folder / name).rglob("*"))
    linked = {os.path.realpath(path): path.name for path in paths if path.is_symlink()}
    found: dict[Path, str | None] = {}
    for path in paths:
        is_expected = path.relative_to(folder).as_posix() in expected
        if path.suffix not in (".py", ".md") or is_expected or not (text := _generated_text(path)):
            continue
        if path.is_symlink():
            found[path] = "is a symbolic link"
        elif link := linked.get(os.path.realpath(path)):
            found[path] = f"is what {link} links to"
        else:
            found[path] = header.doubt(text)
    for path in [path for path, doubt in found.items() if doubt]:
        for shared in _shared_files(path):
            if shared in found and not found[shared]:
                found[shared] = f"is run by {path.name}"
    return found


def detach(folder: Path, texts: Mapping[str, str], notify: Notify = silently) -> None:
    """Make each unlisted kernel's file standalone if `texts` would change what it runs."""
    listed = {os.path.realpath(folder / name) for name in texts}
    for path in unlisted(folder, texts):
        shared = {p: texts.get(p.relative_to(folder).as_posix()) for p in _shared_files(path)}
        is_affected = any(text != _generated_text(p) for p, text in shared.items())
        if is_affected and not path.is_symlink() and os.path.realpath(path) not in listed:
            try:
                whole = assembly.read(path).text
            except KgenError:  # it did not run before either
                continue
            write(folder, {path.name: whole}, notify)
            notify(f"{path} now holds the shared code that it ran, since that is changing")


def clear_subfolders(
    folder: Path, expected: Collection[str], notify: Notify = silently
) -> list[Path]:
    """Remove the patcher's files and the shared ones that are orphans, and return them."""
    removed = []
    for path, doubt in unlisted(folder, expected).items():
        hidden = f"{path.parent.relative_to(folder).as_posix()}.py"
        if path.parent == folder:
            continue
        if doubt and path.name == "__init__.py" and hidden in expected:
            copy, data = _backup(path)
            files.write_all({copy: data}, durable=True)
            notify(f"{path} {doubt}, but would hide {hidden}; its text is kept in {copy.name}")
        elif doubt:
            continue
        remove(path, folder)
        removed.append(path)
    return removed


def remove(path: Path, folder: Path) -> None:
    """With the subfolders of `folder` that then hold nothing but Python's bytecode."""
    try:
        path.unlink(missing_ok=True)
        for parent in path.parents[: len(path.relative_to(folder).parts) - 1]:
            if {each.name for each in parent.iterdir()} <= {"__pycache__"}:
                shutil.rmtree(parent)
    except OSError as error:
        raise KgenError(f"{path}: cannot remove it: {error.strerror}") from None


def _backup(path: Path) -> tuple[Path, bytes]:
    data = path.read_bytes()
    return path.with_name(f"{path.name}.{hashlib.sha256(data).hexdigest()[:8]}.orig"), data


def _shared_files(path: Path) -> list[Path]:
    try:
        return assembly.shared_files(files.read_text(path), path)
    except KgenError:
        return []


def _current_text(path: Path) -> str | None:
    return files.read_text(path) if files.exists(path) else None


def _generated_text(path: Path) -> str | None:
    try:
        text = files.read_text(path) if path.is_file() else ""
    except KgenError:  # what kgen cannot even read, it did not write
        return None
    return text if header.is_generated(text) else None
