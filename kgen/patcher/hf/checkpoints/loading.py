"""From a folder or a hub id to a model of transformers, not yet patched."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
import transformers
from transformers.utils import GENERATION_CONFIG_NAME

from ...parts import Table
from ...quantized.modules import PackedWeight
from .. import building
from . import adapter, files, plain, quant_methods
from .errors import CheckpointError, within
from .filling import Filling
from .inventory import Inventory
from .repository import CONFIG, QUANTIZATION_KEYS, Repository, dtype_of_weights

_HALVES = (torch.float16, torch.bfloat16)


def load(
    source: str | os.PathLike[str],
    device: torch.device | str | int | None,
    dtype: torch.dtype | None,
    revision: str | None,
    parts: Table,
) -> Any:
    name, target = os.fspath(source), _device(device)
    if dtype not in (None, *_HALVES, torch.float32):
        raise CheckpointError(f"dtype is {dtype!r}, but needs torch.float16, bfloat16 or float32")
    with within(name):
        return _load(Repository(name, revision), target, dtype, parts)


def _load(named: Repository, device: torch.device, dtype: torch.dtype | None, parts: Table) -> Any:
    # Whatever the configs rule out is refused before any weights are fetched.
    repository = named.base()
    if (table := repository.table(CONFIG)) is None:
        raise CheckpointError(f"has no {CONFIG}")
    quant_config = quant_methods.of_config(table, repository.table)
    has_adapter = adapter.check(named, quant_config is not None)
    with _building(table):
        config = transformers.AutoConfig.from_pretrained(repository.folder, trust_remote_code=False)
    dtype = dtype or config.dtype or _stored_dtype(repository)
    with _building(table):
        empty = building.from_config(config, dtype, "meta")
    if quant_config and empty.dtype not in _HALVES:
        raise CheckpointError("is quantized, so it needs dtype=torch.float16 or torch.bfloat16")
    repository.table(GENERATION_CONFIG_NAME)  # transformers would pass over a damaged one

    tensors = files.tensors(repository, table.get("transformers_weights"))
    model, filling = unpacked_part(empty, tensors, quant_config, parts)
    model.name_or_path = model.config.name_or_path = repository.source
    model._revision = None if repository.is_local else repository.folder.name  # for its MTP layer
    _read_generation_config(model, repository)
    if has_adapter:
        adapter.attach(model, named, filling.paths)
    filling.run(model, device)
    for parameter in model.parameters():  # so that none is a view of a file
        parameter.data = parameter.data.to(device, copy=True)
    if quant_config:
        _mark_as_quantized(model, table, saves_adapter=has_adapter)
    return model.to(device).eval()


def unpacked_part(empty: Any, tensors: Any, quant_config: Any, parts: Table) -> tuple[Any, Filling]:
    """A model like `empty` on the CPU, and what puts its packed modules into it."""
    inventory = Inventory(tensors, empty)
    filling = Filling(empty, inventory, quant_config, parts)
    if quant_config:
        inventory.drop_idle_scales()
    is_strict = bool(quant_config) or any(
        name.startswith(f"{type(empty).__module__}.") for name in parts
    )
    return plain.load(empty, inventory.unclaimed() | filling.state_dict(), is_strict), filling


def _device(device: torch.device | str | int | None) -> torch.device:
    usual = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.empty(0, device=usual if device is None else device).device
    except (AssertionError, RuntimeError, TypeError) as error:
        raise CheckpointError(f"device is {device!r}, which cannot be used: {error}") from None


@contextmanager
def _building(table: dict[str, Any]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise CheckpointError(
            f"transformers cannot build the model of {CONFIG}, whose model_type is "
            f"{table.get('model_type')!r}: {error!r}"
        ) from error


def _stored_dtype(repository: Repository) -> torch.dtype | None:
    name = dtype_of_weights(repository.dtypes())
    return getattr(torch, name) if name else None


def _read_generation_config(model: Any, repository: Repository) -> None:
    """From its own file, or else from the settings in config.json."""
    if model.can_generate():
        model.adjust_generation_fn(
            generation_config=None,
            from_auto_class=False,
            from_pipeline=None,
            pretrained_model_name_or_path=str(repository.folder),
            cache_dir=None,
            force_download=False,
            proxies=None,
            local_files_only=True,
            token=None,
            revision=None,
            subfolder="",
            trust_remote_code=False,
        )


def _mark_as_quantized(model: Any, table: dict[str, Any], saves_adapter: bool) -> None:
    """Saving would write our layout, without the idle scales, under a config that names another.

    A model with an adapter saves only that.
    """
    vars(model.config).update({k: table[k] for k in QUANTIZATION_KEYS if k in table})
    if not saves_adapter:
        model.save_pretrained = _refuse_to_save
    for each in list(model.modules())[1:]:
        if hasattr(each, "save_pretrained") and any(
            isinstance(module, PackedWeight) for module in each.modules()
        ):
            each.save_pretrained = _refuse_to_save


def _refuse_to_save(*arguments: Any, **keywords: Any) -> NoReturn:
    raise CheckpointError(
        "this model's weights are repacked, and no checkpoint format holds them so; "
        "copy the checkpoint that it was loaded from instead"
    )
