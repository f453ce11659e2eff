"""From a folder or a hub id to a model of transformers, not yet patched."""

import os
from collections.abc import Mapping
from typing import Any, NoReturn

import torch
import transformers

from ..architectures import ARCHITECTURES, MULTIMODAL
from ..quantized.modules import PackedWeight
from . import building
from . import scheme as schemes
from .errors import CheckpointError, within
from .files import Files, Stored
from .filling import Filling

_HALVES = (torch.float16, torch.bfloat16)


def load(
    source: str | os.PathLike[str],
    device: torch.device | str | int | None,
    dtype: torch.dtype | None,
    revision: str | None,
) -> Any:
    name, target = os.fspath(source), _device(device)
    if dtype not in (None, *_HALVES, torch.float32):
        raise CheckpointError(f"dtype is {dtype!r}, but needs torch.float16, bfloat16 or float32")
    with within(name):
        files = Files(name, revision)
        if (table := files.table("config.json")) is None:
            raise CheckpointError("has no config.json")
        # Whatever the config rules out is refused before any weights are fetched.
        scheme, model = schemes.of_config(table), _empty_model(table, dtype)
        if scheme and model.dtype not in _HALVES:
            raise CheckpointError("is quantized, so it needs dtype=torch.float16 or torch.bfloat16")
        generation, tensors = files.table("generation_config.json"), files.tensors()
        if scheme or model.config.model_type in ARCHITECTURES.keys() | MULTIMODAL.keys():
            Filling(model, tensors, scheme, target).run()
        else:
            model = _through_transformers(model, tensors).to(target)
    if generation is not None and model.can_generate():
        model.generation_config = transformers.GenerationConfig.from_dict(generation)
    model.name_or_path = model.config.name_or_path = name
    _forbid_saving(model)
    return model.eval()


def _device(device: torch.device | str | int | None) -> torch.device:
    usual = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.empty(0, device=usual if device is None else device).device
    except (AssertionError, RuntimeError, TypeError) as error:
        raise CheckpointError(f"device is {device!r}, which cannot be used: {error}") from None


def _empty_model(table: Mapping[str, Any], dtype: torch.dtype | None) -> Any:
    try:
        return building.build(table["model_type"], table, dtype, "meta")
    except Exception as error:
        raise CheckpointError(
            f"transformers cannot build the model of config.json, whose model_type is "
            f"{table.get('model_type')!r}: {error!r}"
        ) from error


def _through_transformers(empty: Any, tensors: Mapping[str, Stored]) -> Any:
    """A plain model of any other architecture, whose tensors only transformers can rearrange."""
    for stored in tensors.values():
        if stored.dtype.startswith("F8") or stored.dtype == "I8":
            raise CheckpointError(f"{stored} is quantized, but config.json does not say how")
    model, report = type(empty).from_pretrained(
        None,
        config=empty.config,
        state_dict={name: stored.read() for name, stored in tensors.items()},
        dtype=empty.dtype,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    for name in sorted(report["missing_keys"]):
        raise CheckpointError(f"the tensor {name} is missing")
    for name, got, wanted in sorted(report["mismatched_keys"]):
        raise CheckpointError(f"{name} is {list(got)}, but config.json asks for {list(wanted)}")
    return model


def _forbid_saving(model: Any) -> None:
    """It would write our layout under a config that names another."""
    for each in model.modules():
        if hasattr(each, "save_pretrained") and any(
            isinstance(module, PackedWeight) for module in each.modules()
        ):
            each.save_pretrained = _refuse_to_save


def _refuse_to_save(*arguments: Any, **keywords: Any) -> NoReturn:
    raise CheckpointError(
        "this model's weights are repacked, and no checkpoint format holds them so; "
        "copy the checkpoint that it was loaded from instead"
    )
