"""The one error of reading a checkpoint."""

from collections.abc import Iterator
from contextlib import contextmanager


class CheckpointError(ValueError):
    """It names the file, the key or the tensor that does not fit."""


@contextmanager
def within(place: object) -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        raise CheckpointError(f"{place}: {error}") from error.__cause__
