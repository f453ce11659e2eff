"""A shared file's name and docstring, from the kernels that run it and from what it holds."""

import re
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from kgen.codegen.sharing.statements import Statement
from kgen.kit import fields
from kgen.kit.formatting import LINE_LENGTH
from kgen.specs.spec import Spec


def label(
    users: Sequence[Spec], specs: Sequence[Spec], body: Sequence[Statement]
) -> tuple[str, str]:
    """Like `gemm_add`, or like `gemm_accumulate` if no parameter tells the users from the rest."""
    longest_first = sorted(body, key=lambda each: -each.text.count("\n"))
    held = [name for each in longest_first for name in each.defined]
    if len(kinds := {_kind(spec) for spec in users}) > 1:
        return held[0].strip("_"), _summary(f"Code that {len(users)} kernels share", held)

    (kind,) = kinds
    peers = [spec for spec in specs if _kind(spec) == kind]
    choices = dict(_common_choices(users).items() - _common_choices(peers).items())
    words = [kind, *(name if v is True else v for name, v in sorted(choices.items()))]
    if sum(choices.items() <= _choices(spec).items() for spec in peers) > len(users):
        words += held[0].split("_")
        title = f"Code of {len(users)} of the {len(peers)} {kind} files"
    else:
        stated = (name if v is True else f"{name} = {v}" for name, v in sorted(choices.items()))
        title = f"Code of every {kind} file" + f" with {', '.join(stated)}" * bool(choices)
    name = "_".join(dict.fromkeys(filter(None, words)))
    return re.sub(r"\W", "_", name, flags=re.ASCII).lower(), _summary(title, held)


def _kind(spec: Spec) -> str:
    """Families with one folder of templates, like the three norms, count as one."""
    return spec.family.name if spec.family.folder else PurePath(spec.family.template).parent.name


def _choices(spec: Spec) -> dict[str, Any]:
    """What was asked for, apart from numbers."""
    values, chosen = fields.values_of(spec.parameters), fields.without_defaults(spec.parameters)
    return {n: v for n, v in values.items() if n in chosen and (v is True or isinstance(v, str))}


def _common_choices(specs: Sequence[Spec]) -> dict[str, Any]:
    first, *others = map(_choices, specs)
    return {name: v for name, v in first.items() if all(o.get(name) == v for o in others)}


def _summary(title: str, held: Sequence[str]) -> str:
    """One line, with as many of the names as fit."""
    room = LINE_LENGTH - len('""""""')
    for count in range(len(held), 0, -1):
        more = f" and {len(held) - count} more" * (count < len(held))
        if len(summary := f"{title}: {', '.join(held[:count])}{more}.") <= room:
            return summary
    return f"{title[: room - 1]}."
