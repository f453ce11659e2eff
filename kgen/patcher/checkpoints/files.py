"""A checkpoint's files, from a folder or the hub. Only JSON and safetensors are opened."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import torch
from huggingface_hub import errors, hf_hub_download
from safetensors import SafetensorError, safe_open

from .errors import CheckpointError

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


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


class Files:
    def __init__(self, source: str, revision: str | None) -> None:
        self._source, self._revision, self._folder = source, revision, Path(source).expanduser()
        self._hint = ""  # on why a file may only seem to be missing
        self._is_local = self._folder.is_dir()
        if self._is_local and revision is not None:
            raise CheckpointError("is a folder, but a revision is for a model on the hub")
        is_id = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", source) and not self._folder.exists()
        if not (self._is_local or is_id):
            raise CheckpointError("is neither a folder nor the id of a model on the hub")

    def table(self, name: str) -> dict[str, Any] | None:
        """Of a JSON file, if there is one."""
        if (path := self._find(name)) is None:
            return None
        try:
            table = json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise CheckpointError(f"{name} cannot be read: {error}") from None
        if not isinstance(table, dict):
            raise CheckpointError(f"{name} needs to hold a table")
        return table

    def tensors(self) -> dict[str, Stored]:
        """From the headers of all shards, which are checked against the files' lengths."""
        if path := self._find(_SINGLE):
            return _open(path)
        if (index := self.table(_INDEX)) is None:
            raise CheckpointError(
                f"has neither {_SINGLE} nor {_INDEX}, and kgen loads no pickle{self._hint}"
            )
        homes = index.get("weight_map")
        if not isinstance(homes, dict) or not all(isinstance(v, str) for v in homes.values()):
            raise CheckpointError(f"{_INDEX} needs a weight_map, from tensors to their shards")
        shards = {name: self._shard(name) for name in sorted(set(homes.values()))}
        for name, shard in homes.items():
            if name not in shards[shard]:
                raise CheckpointError(f"{name} is not in {shard}, where {_INDEX} says it is")
        return {name: shards[shard][name] for name, shard in homes.items()}

    def _shard(self, name: str) -> dict[str, Stored]:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise CheckpointError(f"{_INDEX} names the shard {name!r}, which is outside its folder")
        if (path := self._find(name)) is None:
            raise CheckpointError(f"the shard {name} is missing{self._hint}")
        return _open(path)

    def _find(self, name: str) -> Path | None:
        if self._is_local:
            return path if (path := self._folder / name).is_file() else None
        try:
            return Path(hf_hub_download(self._source, name, revision=self._revision))
        except Exception as error:
            if isinstance(error, errors.LocalEntryNotFoundError):
                self._hint = " (the hub did not answer, so only its cache was searched)"
            if isinstance(error, errors.EntryNotFoundError) and name != "config.json":
                return None
            raise CheckpointError(
                f"is not a folder here, and the hub gave no {name} for it: {error}"
            ) from error


def _open(path: Path) -> dict[str, Stored]:
    try:
        handle: Any = safe_open(path, "pt")
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"{path.name} is truncated, or no safetensors: {error}") from None
    views = {name: handle.get_slice(name) for name in handle.keys()}  # noqa: SIM118
    return {
        n: Stored(n, path, v.get_dtype(), tuple(v.get_shape()), handle) for n, v in views.items()
    }
