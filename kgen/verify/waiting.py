"""Judges on a kernel's Triton IR whether a dependent launch waits before it touches memory."""

import re
from collections.abc import Collection

_ACCESS = re.compile(
    r"\btt(?:n?g)?\.(load|store|atomic_\w+|descriptor_\w+|async_\w*copy\w+|call)\b ?(%[\w.]+)?"
)
# Inline assembly, or in later Tritons an operation of its own.
_WAIT = re.compile(r"griddepcontrol\.wait|\btt\.grid_dependency_wait\b")
_VALUE = re.compile(r"%[\w.]+")
# Operations that give the pointers that they are given, moved or rearranged.
_KEEPS_POINTERS = re.compile(r"= (tt\.(addptr|splat|broadcast|expand_dims|reshape)|arith\.select) ")


def fault(ttir: str, early_pointers: Collection[str] = ()) -> str | None:
    """Only the arguments in `early_pointers` may be loaded from sooner.

    A wait inside a branch or a loop counts only until that ends.
    """
    if not _WAIT.search(ttir):
        return "is launched with PDL, but never calls gdc_wait"
    waited = [False]  # for each region that is open
    early = {f"%{name}" for name in early_pointers}
    for line in map(str.strip, ttir.partition("tt.func private")[0].splitlines()):
        if line.startswith("}"):
            waited.pop()
        if _WAIT.search(line):
            waited[-1] = True
        elif (access := _ACCESS.search(line)) and not any(waited):
            if access[1] != "load" or access[2] not in early:
                return f"is launched with PDL, but can reach a {access[1]} before gdc_wait"
        elif _KEEPS_POINTERS.search(line):
            result, *operands = _VALUE.findall(line)
            sources = operands[1:3] if "arith.select" in line else operands[:1]
            early = early | {result} if early.issuperset(sources) else early - {result}
        if line.endswith("{"):
            waited.append(False)
    return None
