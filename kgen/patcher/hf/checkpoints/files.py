"""A checkpoint's tensors, from the headers of its shards. Only safetensors are opened."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from .errors import CheckpointError
from .repository import Repository


class Stored(NamedTuple):
    """A tensor that has not been read yet."""

    name: str
    shard: Path
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]
    handle: Any

    def __str__(self) -> str:
        return f"{self.name} in {self.shard.name}"

    def read(self) -> torch.Tensor:
        """It may be a view of the file."""
        tensor: torch.Tensor = self.handle.get_tensor(self.name)
        return tensor


def tensors(repository: Repository, named: str | None) -> dict[str, Stored]:
    """`named` is the file or the index that the config names as `transformers_weights`."""
    candidates = [named] if named else [SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME]
    first = next((name for name in candidates if _find(repository, name, "config.json")), None)
    if first is None:
        raise CheckpointError(
            f"has no {' or '.join(candidates)}, and kgen loads no pickle{repository.hint}"
        )
    if not first.endswith(".json"):
        return _open(repository, first, "config.json")
    homes = (repository.table(first) or {}).get("weight_map")
    if not isinstance(homes, dict) or not all(isinstance(v, str) for v in homes.values()):
        raise CheckpointError(f"{first} needs a weight_map, from tensors to their shards")
    shards = {name: _open(repository, name, first) for name in sorted(set(homes.values()))}
    for name, shard in homes.items():
        if name not in shards[shard]:
            raise CheckpointError(f"{name} is not in {shard}, where {first} says it is")
    # transformers also loads what a shard holds beyond its index.
    held = {name: stored for shard in shards.values() for name, stored in shard.items()}
    return held | {name: shards[shard][name] for name, shard in homes.items()}


def _find(repository: Repository, name: str, named_by: str) -> Path | None:
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise CheckpointError(f"{named_by} names the file {name!r}, which is outside its folder")
    return repository.find(name)


def _open(repository: Repository, name: str, named_by: str) -> dict[str, Stored]:
    """safetensors checks the header against the file's length."""
    if (path := _find(repository, name, named_by)) is None:
        raise CheckpointError(f"the shard {name} is missing{repository.hint}")
    try:
        handle: Any = safe_open(path, "pt")
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"{path.name} is truncated, or no safetensors: {error}") from None
    views = {name: handle.get_slice(name) for name in handle.keys()}  # noqa: SIM118
    return {
        n: Stored(n, path, v.get_dtype(), tuple(v.get_shape()), handle) for n, v in views.items()
    }
