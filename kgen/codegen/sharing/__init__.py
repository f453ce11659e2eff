"""Cuts the standalone files of a model's folder so that each definition is written once.

A definition that several files have goes into the shared file of exactly those files. Each of them
then runs its shared files first, in its own namespace, and ends up as the module that it was.
"""

import builtins
import itertools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kgen.codegen import linking
from kgen.codegen.sharing import imports, including, labels, statements
from kgen.codegen.sharing.imports import Import
from kgen.codegen.sharing.statements import File, Statement, defined_by, used_by
from kgen.specs import header
from kgen.specs.spec import Spec

_LEAST_SAVING = 15  # lines, which is what another file's header and imports take
_LIBRARY_SUMMARY = "What every kernel's file runs first: checks, launching and torch operators."
_NO_LINT = "# ruff: noqa: F821 (other files that run in this namespace define those names)\n"


class _Key(NamedTuple):
    """Equal for definitions that can stand in for each other."""

    text: str
    imports: frozenset[Import]


@dataclass
class _Group:
    """The definitions that exactly these kernels have."""

    users: tuple[int, ...]
    body: dict[_Key, Statement] = field(default_factory=dict)


def share(specs: Sequence[Spec], texts: Mapping[str, str]) -> dict[str, str]:
    """From the kernels' texts, those of their files and of the shared ones, by their paths."""
    files = [statements.parse(texts[spec.file_name], spec.file_name) for spec in specs]
    keys = [_movable(file) for file in files]
    library = _library(specs, keys)
    groups = _groups([{k: s for k, s in own.items() if k not in library.body} for own in keys])

    shared, runs = dict[str, str](), [list[str]() for _ in specs]
    moved = [set[_Key]() for _ in specs]
    for group in [library, *groups] if specs else []:
        users, body = [specs[at] for at in group.users], list(group.body.values())
        if group is library:
            name, summary = including.LIBRARY, _LIBRARY_SUMMARY
        else:
            stem, summary = labels.label(users, specs, body)
            stems = itertools.chain([stem], (f"{stem}_{n}" for n in itertools.count(2)))
            name = next(f"{stem}.py" for stem in stems if f"{stem}.py" not in shared)
        shared[name] = _shared_text(summary, group, [files[at] for at in group.users])
        for at in group.users:
            runs[at].append(name)
            moved[at].update(group.body)

    found = {}
    for at, (spec, file) in enumerate(zip(specs, files, strict=True)):
        gone = {statement for key, statement in keys[at].items() if key in moved[at]}
        found[spec.file_name] = _own_text(file, gone, runs[at])
    return found | {f"{including.FOLDER}/{name}": text for name, text in shared.items()}


def _key(statement: Statement, file: File) -> _Key:
    needed = frozenset(each for each in file.imports if each.binds in statement.used)
    return _Key(statement.text.strip(), needed)


def _movable(file: File) -> dict[_Key, Statement]:
    """Constants and other statements stay where they are, unless they are the library's."""
    counts = Counter(name for each in file.body for name in each.defined)
    counts.update(including.VARIABLES)
    return {
        _key(each, file): each
        for each in file.body
        if each.is_definition or each.text.strip() in linking.library_texts()
        if all(counts[name] == 1 for name in each.defined)
    }


def _library(specs: Sequence[Spec], keys: Sequence[Mapping[_Key, Statement]]) -> _Group:
    """What any file has of kgen's library, and then the private helpers that all families have."""
    found = (s for own in keys for key, s in own.items() if key.text in linking.library_texts())
    file = statements.parse(linking.library_file({including.LIST_OF_FILES, *defined_by(found)}))
    library = _Group(tuple(range(len(specs))), {_key(each, file): each for each in file.body})
    if len({spec.family.template for spec in specs}) > 1:
        for key, each in keys[0].items():
            is_private = all(name.startswith("_") for name in each.defined)
            if is_private and not _needs(key, each) and all(key in own for own in keys):
                library.body.setdefault(key, each)
    return library


def _needs(key: _Key, statement: Statement) -> frozenset[str]:
    """What must be defined before this is, apart from imports and Python's own names."""
    return statement.used_on_import - {each.binds for each in key.imports} - {*vars(builtins)}


def _groups(keys: list[dict[_Key, Statement]]) -> list[_Group]:
    """Those of the most kernels first, so that a class is there before whatever names it."""
    while True:
        users: dict[_Key, tuple[int, ...]] = {}
        for at, own in enumerate(keys):
            users |= {key: (*users.get(key, ()), at) for key in own}
        groups: dict[tuple[int, ...], _Group] = {}
        for key, group in users.items():
            groups.setdefault(group, _Group(group)).body[key] = keys[group[0]][key]
        staying = {key for group in groups.values() for key in _staying(group, keys, users)}
        if not staying:
            return sorted(groups.values(), key=lambda group: -len(group.users))
        keys = [{key: s for key, s in own.items() if key not in staying} for own in keys]


def _staying(
    group: _Group, keys: Sequence[Mapping[_Key, Statement]], users: Mapping[_Key, Sequence[int]]
) -> list[_Key]:
    """Shared files run before a kernel's constants, so on import they can name only classes."""
    lines = sum(each.text.count("\n") for each in group.body.values())
    if lines * (len(group.users) - 1) < _LEAST_SAVING:
        return list(group.body)
    earlier = (s for key, s in keys[group.users[0]].items() if {*group.users} <= {*users[key]})
    classes = defined_by(each for each in earlier if each.is_class)
    return [key for key, each in group.body.items() if not _needs(key, each) <= classes]


def _shared_text(summary: str, group: _Group, users: Iterable[File]) -> str:
    body = list(group.body.values())
    foreign = defined_by(each for file in users for each in file.body) - defined_by(body)
    needed = imports.text(each for key in group.body for each in key.imports)
    head = _NO_LINT * bool(foreign & used_by(body)) + f'"""{summary}"""\n'
    return header.copied(head + needed + _spaced(body), source="its templates")


def _own_text(file: File, gone: set[Statement], shared: Sequence[str]) -> str:
    body = [each for each in file.body if each not in gone]
    unneeded = used_by(gone) - used_by(body)
    needed = [including.IMPORT, *(each for each in file.imports if each.binds not in unneeded)]
    loop = including.loop(shared)
    return header.seal(f"{file.head}{imports.text(needed)}\n{_NO_LINT}{loop}{_spaced(body)}")


def _spaced(body: Sequence[Statement]) -> str:
    """With the blank lines that ruff wants between statements that were not neighbours before."""
    text = ""
    for before, each in zip([None, *body], body, strict=False):
        code = each.text.lstrip("\n")
        if each.is_definition or (before and before.is_definition):
            text += f"\n\n{code}"
        else:
            text += "\n" * (before is None or code != each.text) + code
    return text
