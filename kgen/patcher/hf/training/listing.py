"""Keeps a patch's report true in training, where only a call shows whether a kernel serves."""

import weakref
from typing import NamedTuple

from ... import tracing
from ...report import Patch


class _Seen(NamedTuple):
    running: dict[str, str]  # those of `swapped` that have run
    declined: set[str]  # and those that were moved to `left`


_seen: weakref.WeakKeyDictionary[Patch, _Seen] = weakref.WeakKeyDictionary()


def as_running(patch: Patch, name: str, kernels: str, with_parts: bool = False) -> None:
    """Autocast may have chosen other kernels. They also do the work of any parts."""
    _as_running(patch.handle, name, kernels, with_parts)


def as_left(patch: Patch, name: str, reason: str) -> None:
    """Unless its kernel has run, and until it does."""
    _as_left(patch.handle, name, reason)


@tracing.untraced
def _as_running(handle: str, name: str, kernels: str, with_parts: bool) -> None:
    patch, (running, declined) = _found(handle)
    if running.get(name) == kernels:
        return
    running[name], prefix = kernels, name and f"{name}."
    others = (*patch.swapped, *declined) if with_parts else ()
    for each in (name, *(n for n in others if n.startswith(prefix) and n not in running)):
        patch.swapped[each] = kernels
        patch.left.pop(each, None)


@tracing.untraced
def _as_left(handle: str, name: str, reason: str) -> None:
    patch, (running, declined) = _found(handle)
    if name not in running and name in patch.swapped:
        del patch.swapped[name]
        patch.left[name] = reason
        declined.add(name)


def _found(handle: str) -> tuple[Patch, _Seen]:
    patch = tracing.BY_HANDLE[handle]
    return patch, _seen.setdefault(patch, _Seen({}, set()))
