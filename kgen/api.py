"""`kgen.patch` and `kgen.load`: the patcher, with kernels from a folder or from the JIT."""

import os
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from kgen.kit.errors import KgenError
from kgen.patcher.hf.checkpoints.errors import CheckpointError
from kgen.patcher.hf.context import Context
from kgen.patcher.hf.walk import Walk
from kgen.patcher.parts import table_of
from kgen.patcher.report import Patch
from kgen.runtime import features
from kgen.runtime.sources import Folder, JustInTime, project_root

__all__ = ["Patch", "load", "patch"]


def load(
    folder_or_hub_id: str | os.PathLike[str],
    *,
    device: torch.device | str | int | None = None,
    dtype: torch.dtype | None = None,
    revision: str | None = None,
    kernels: str | os.PathLike[str] | None = None,
    strict: bool = False,
    patched: bool = True,
) -> Any:
    """A model of transformers from a plain or quantized checkpoint, with any adapter in it.

    Quantized weights stay packed. The defaults are the GPU if there is one, and the config's dtype.
    `kernels` and `strict` go to `patch`, which `patched=False` leaves to the caller.
    """
    from kgen.patcher.hf.checkpoints import loading  # it needs transformers

    parts = table_of(_features(kernels))
    try:
        model = loading.load(folder_or_hub_id, device, dtype, revision, parts)
    except CheckpointError as error:
        raise KgenError(str(error)) from error.__cause__
    if patched:
        patch(model, kernels, strict=strict)
    return model


def patch(
    model: nn.Module,
    kernels: str | os.PathLike[str] | None = None,
    *,
    strict: bool = False,
    training: bool = False,
    keep_logits: bool = False,
) -> Patch:
    """Swap kernels into the model, from a folder of generated files or else from `kgen.jit`.

    Do it once the model is on its device. Its parameters are not touched. A call that a kernel
    cannot serve takes the original path and is counted, or with `strict` raises KgenError.

    With `training`, the kernels have backward passes, and the model may move to its device later.
    In training mode, a call with labels then gives its loss without the logits, unless
    `keep_logits` leaves the head and the loss as they are.
    """
    if not isinstance(model, nn.Module):
        raise KgenError(f"model is a {type(model).__name__}, but needs to be a torch.nn.Module")
    source = JustInTime() if kernels is None else Folder(Path(kernels))
    context = Context(source, table_of(found := _features(kernels)))
    return Walk(model, context, Patch(strict, KgenError), training, keep_logits).run(found)


def _features(kernels: str | os.PathLike[str] | None) -> list[ModuleType]:
    """With the architectures of the project around those kernels, or around the current folder."""
    return features.everything(project_root(Path(kernels or ".")))
