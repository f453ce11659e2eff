"""Reads a model's config.json, from disk or from the Hugging Face hub."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kgen.kit import fields, files
from kgen.kit.dtypes import DType
from kgen.kit.errors import KgenError, describe_causes, within
from kgen.patcher.hf.checkpoints import quant_methods
from kgen.patcher.hf.checkpoints.errors import CheckpointError
from kgen.patcher.hf.checkpoints.quant_config import QuantConfig
from kgen.patcher.hf.checkpoints.repository import (
    ADAPTER_CONFIG,
    CONFIG,
    Repository,
    dtype_of_weights,
    is_hub_id,
)

_MAX_BYTES = 64 * 2**20  # a quantizer may list every expert


@dataclass(frozen=True)
class Document:
    """A config.json."""

    source: str
    raw: Mapping[str, Any]
    keys: Mapping[str, Any]  # in their normal spelling
    model_type: str
    dtype: DType
    quant_config: QuantConfig | None = None  # if it is quantized
    adapter: Mapping[str, Any] | None = None  # the config of one that is stored with it


def read(source: str, dtype: str | None = None, revision: str | None = None) -> Document:
    with within("--dtype"):
        override = {} if dtype is None else {"dtype": DType.parse(dtype)}
    given = _repository(source, revision)
    with _reading(source):
        repository = given.base() if given else None
        adapter = given.table(ADAPTER_CONFIG) if given else None
    path = repository.folder / CONFIG if repository else Path(source).expanduser()
    text = files.read_settings(path, _MAX_BYTES)
    with _reading(source):
        raw: Any = files.parse_json(text)
        keys = fields.normalize_keys(raw)
        if not keys.get("model_type"):
            raise KgenError(f"has no model_type, which a transformers {CONFIG} needs")
        text_keys = fields.normalize_keys(keys.get("text_config") or {})
        quant_config = quant_methods.of_config(
            keys, repository.table if repository else lambda _: None
        )
        # transformers loads the whole model in the top level's dtype, if that names one.
        named = override.get("dtype") or _dtype(keys)
        stored = repository.dtypes() if repository and (quant_config or not named) else {}
        with within("dtype"):
            found = DType.parse(named or dtype_of_weights(stored) or _dtype(text_keys) or "float32")
        if quant_config and found == DType.FLOAT32:
            raise KgenError("is quantized, which needs --dtype float16 or bfloat16")
    if quant_config and stored:
        quant_config = quant_config.with_tensors(stored)
    return Document(source, raw, keys, str(keys["model_type"]), found, quant_config, adapter)


@contextmanager
def _reading(source: str) -> Iterator[None]:
    with within(source):
        try:
            yield
        except CheckpointError as error:
            cause = error.__cause__ and error.__cause__.__cause__
            trail = f" <- {describe_causes(cause)}" if cause else ""
            raise KgenError(f"{error}{trail}") from error.__cause__


def _repository(source: str, revision: str | None) -> Repository | None:
    """The checkpoint, as `kgen.load` finds it. A config under another name stands alone."""
    path = Path(source).expanduser()
    if not is_hub_id(source) or path.suffix == ".json":
        if revision is not None:
            raise KgenError(f"--revision is for a model on the hub, but {source} is a path")
        if path.name == CONFIG and path.is_file():
            path = path.parent
        if not path.is_dir():
            return None
    with _reading(source):
        return Repository(str(path), revision)


def _dtype(table: Mapping[str, Any]) -> Any:
    """Older files call it `torch_dtype`."""
    return table.get("dtype") or table.get("torch_dtype")
