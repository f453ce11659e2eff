"""A checkpoint's folder, or one commit of it on the hub. Nothing here needs torch."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import huggingface_hub

from .errors import CheckpointError

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
QUANTIZATION_KEYS = ("quantization_config", "compression_config")  # the second is the older name
DTYPES = {"F16": "float16", "BF16": "bfloat16", "F32": "float32"}  # by safetensors' names


def is_hub_id(source: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", source)) and not Path(source).exists()


class Repository:
    def __init__(self, source: str, revision: str | None) -> None:
        self.source, self.folder = source, Path(source).expanduser()
        self.hint = ""  # on why a file may only seem to be missing
        self.is_local = self.folder.is_dir()
        if self.is_local and revision is not None:
            raise CheckpointError("is a folder, but a revision is for a model on the hub")
        if not (self.is_local or is_hub_id(source)):
            raise CheckpointError("is neither a folder nor the id of a model on the hub")
        self._revision = revision
        if (first := self.find(CONFIG) or self.find(ADAPTER_CONFIG)) is None:
            lacks = "has" if self.is_local else "is not a folder here, and the hub gave"
            raise CheckpointError(f"{lacks} no {CONFIG}{self.hint}")
        # The cache names a folder after its commit. A branch may move between two downloads.
        self.folder, self._revision = first.parent, first.parent.name

    def find(self, name: str) -> Path | None:
        """A file of the hub is downloaded into `folder`."""
        if self.is_local:
            return path if (path := self.folder / name).is_file() else None
        from huggingface_hub import errors  # slow to import

        try:
            return Path(huggingface_hub.hf_hub_download(self.source, name, revision=self._revision))
        except errors.EntryNotFoundError as error:
            if isinstance(error, errors.LocalEntryNotFoundError):
                self.hint = " (the hub did not answer, so only its cache was searched)"
            return None
        except Exception as error:
            raise CheckpointError(
                f"is not a folder here, and the hub gave no {name} for it: {error}"
            ) from error

    def table(self, name: str) -> dict[str, Any] | None:
        """Of a JSON file, if there is one."""
        if (path := self.find(name)) is None:
            return None
        try:
            table = json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise CheckpointError(f"{name} cannot be read: {error}") from None
        if not isinstance(table, dict):
            raise CheckpointError(f"{name} needs to hold a table")
        return table

    def base(self) -> "Repository":
        """Where transformers takes the model from: here, or from where an adapter points."""
        adapter = self.table(ADAPTER_CONFIG)
        if adapter is None or (self.is_local and self.find(CONFIG)):
            return self
        name = adapter.get("base_model_name_or_path")
        if not name or not isinstance(name, str):
            raise CheckpointError(f"{ADAPTER_CONFIG} has no base_model_name_or_path")
        if name == self.source:
            return self
        try:
            return Repository(name, adapter.get("revision") if is_hub_id(name) else None)
        except CheckpointError as error:
            raise CheckpointError(f"its base model {name} {error}") from error.__cause__

    def dtypes(self) -> dict[str, str]:
        """Of each tensor, without a download of the weights. Empty if they are not at hand."""
        from huggingface_hub import errors

        # A clone without Git LFS has pointers in their place.
        absent = errors.NotASafetensorsRepoError, errors.SafetensorsParsingError, FileNotFoundError
        try:
            with suppress(*absent):
                return _dtypes(huggingface_hub.get_local_safetensors_metadata(self.folder))
            if not (self.is_local or huggingface_hub.is_offline_mode()):
                with suppress(*absent):
                    read = huggingface_hub.get_safetensors_metadata
                    return _dtypes(read(self.source, revision=self._revision))
        except Exception as error:
            raise CheckpointError(f"its safetensors cannot be read: {error}") from error
        return {}


def _dtypes(headers: Any) -> dict[str, str]:
    files = headers.files_metadata.values()
    return {name: tensor.dtype for file in files for name, tensor in file.tensors.items()}


def dtype_of_weights(dtypes: Mapping[str, str]) -> str | None:
    """For a config that names none. As in transformers, the first weight decides."""
    found = (dtypes[name] for name in sorted(dtypes) if name.endswith(".weight"))
    return next((DTYPES[each] for each in found if each in DTYPES), None)
