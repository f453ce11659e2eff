"""A kernel's file on disk and the shared files that it runs, as one standalone text."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from kgen.codegen.sharing import imports, including, statements
from kgen.codegen.sharing.statements import File, Statement, defined_by, used_by
from kgen.kit import files
from kgen.kit.errors import KgenError
from kgen.specs import header

Origin = tuple[str, int]  # a shared file's path in the folder, or "" for the kernel's, and a line


class Assembly(NamedTuple):
    text: str
    file_name: str  # for Python to know the text by, which no other text on disk has
    origins: dict[int, Origin]  # of the lines that have moved

    def by_file(self, lines: Iterable[int]) -> dict[str, list[int]]:
        found: dict[str, list[int]] = {}
        for name, line in sorted(self.origins.get(line, ("", line)) for line in lines):
            found.setdefault(name, []).append(line)
        return found

    def place(self, line: int) -> str:
        name, line = self.origins.get(line, ("", line))
        return f"{name} line {line}".lstrip()


def shared_files(text: str, path: Path) -> list[Path]:
    """Those that this text runs as the file at `path`, in order."""
    if not header.runs_shared_files(text):
        return []
    _, names = _loop(_parse(text, path), path)
    return [path.parent / including.FOLDER / name for name in names]


def read(path: Path) -> Assembly:
    """The text has a true checksum only if none of the files was edited."""
    text = files.read_text(path)
    if not header.runs_shared_files(text):
        return Assembly(text, str(path.absolute()), {})
    own = _parse(text, path)
    loop, names = _loop(own, path)
    names = [f"{including.FOLDER}/{name}" for name in names]
    texts = {name: files.read_text(path.parent / name) for name in names}
    parts = {name: _parse(each, path.parent / name) for name, each in texts.items()}

    at = own.body.index(loop)
    body = [("", each) for each in own.body[:at]]
    body += [(name, each) for name, part in parts.items() for each in part.body]
    body = _without_idle_library([*body, *(("", each) for each in own.body[at + 1 :])])
    everything = [each for part in (own, *parts.values()) for each in part.body]
    unneeded = used_by(everything) - used_by(each for _, each in body)
    needed = (each for part in (own, *parts.values()) for each in part.imports)

    whole = header.as_standalone(own.head)
    whole += imports.text(each for each in needed if each.binds not in unneeded)
    origins, next_line = dict[int, Origin](), whole.count("\n") + 1
    for name, each in body:
        lines = each.text.count("\n")
        origins |= {next_line + step: (name, each.line + step) for step in range(lines)}
        whole, next_line = whole + each.text, next_line + lines
    is_edited = any(map(header.doubt, (text, *texts.values())))
    return Assembly(whole if is_edited else header.seal(whole), f"{path} as a whole", origins)


def _parse(text: str, path: Path) -> File:
    try:
        return statements.parse(text, str(path))
    except SyntaxError as error:
        raise KgenError(f"{path}, line {error.lineno}: is not Python: {error.msg}") from None


def _loop(file: File, path: Path) -> tuple[Statement, list[str]]:
    for statement in file.body:
        if names := including.file_names(statement.node):
            return statement, names
    raise KgenError(f"{path}: the loop that runs its shared files was edited; run `kgen render`")


def _without_idle_library(body: Sequence[tuple[str, Statement]]) -> list[tuple[str, Statement]]:
    """The library serves the whole folder, so it has definitions that this kernel never names."""
    library = f"{including.FOLDER}/{including.LIBRARY}"
    idle = {each for name, each in body if name == library and each.defined}
    rest = [each for _, each in body if each not in idle]
    wanted, replaced = used_by(rest), defined_by(rest)
    while found := {each for each in idle if each.defined & (wanted - replaced)}:
        idle, wanted = idle - found, used_by(found)
    return [(name, each) for name, each in body if each not in idle]
