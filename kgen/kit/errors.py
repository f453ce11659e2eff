"""The one error that users see, and helpers that make its message precise."""

import difflib
import reprlib
import textwrap
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path


class KgenError(ValueError):
    """A mistake in the user's input, described in one line."""


class UnfitTileError(KgenError):
    """The parameters are valid, but a GPU cannot run them with their tile."""


@contextmanager
def within(place: object) -> Iterator[None]:
    """Prefix any KgenError with the place where it arose."""
    try:
        yield
    except KgenError as error:
        raise type(error)(f"{place}: {error}") from None


def quote(value: object) -> str:
    """A user's value on one short line, however long or odd it is."""
    shortener = reprlib.Repr()
    shortener.maxstring = shortener.maxother = 80
    try:
        return shortener.repr(value)
    except ValueError:  # Python refuses to print an integer of thousands of digits
        return "a huge number"


def unknown(kind: str, value: object, valid: Iterable[str]) -> KgenError:
    """An error for a name that is not among `valid`, with the nearest spelling."""
    names = list(valid)
    nearest = difflib.get_close_matches(str(value).lower()[:100], names, n=1)
    if nearest:
        hint = f"did you mean {nearest[0]!r}?"
    else:
        hint = f"choose from {', '.join(names[:16]) or 'nothing'}{', ...' * (len(names) > 16)}"
    return KgenError(f"unknown {kind} {quote(value)}; {hint}")


def describe(error: BaseException) -> str:
    """Someone else's exception on one line, by its root cause."""
    while error.__cause__ is not None:
        error = error.__cause__
    return f"{type(error).__name__}: {' '.join(str(error).split())[-400:]}"


def describe_causes(error: BaseException) -> str:
    """Someone else's exception on one line, with each one that led to it."""
    line = f"{type(error).__name__}: {textwrap.shorten(str(error), 500)}"
    return f"{line} <- {describe_causes(error.__cause__)}" if error.__cause__ else line


@contextmanager
def users_code(folder: Path | None) -> Iterator[None]:
    """Report a fault in the Python or the templates under `folder` by its file and line."""
    try:
        yield
    except Exception as error:
        if folder is None or isinstance(error, KgenError):
            raise
        raise KgenError(f"{place_in(folder, error)}: {describe(error)}") from None


def place_in(folder: Path, error: BaseException) -> str:
    """The last line under `folder` that led to the error, as `file:line`."""
    places = [(f.filename, f.lineno) for f in traceback.extract_tb(error.__traceback__)]
    # Syntax errors, Python's and Jinja's alike, carry their own place.
    places.append((str(getattr(error, "filename", "")), getattr(error, "lineno", None)))
    inside = [f"{file}:{line}" for file, line in places if Path(file).is_relative_to(folder)]
    return inside[-1] if inside else str(folder)
