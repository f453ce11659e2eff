"""A model of transformers from its config.json alone, without any code that comes with it."""

from typing import Any

from kgen.kit.errors import KgenError, describe, quote
from kgen.models.config import Document


def build(document: Document, device: str) -> Any:
    """With random weights, packed if its config says so, or on "meta" with none."""
    if document.scheme is None or device == "meta":
        return _build(document, device)
    import torch

    from kgen.models import random_packing

    model = _build(document, "meta")
    random_packing.materialize(model, document.scheme.packing_of, torch.device(device))
    return model


def _build(document: Document, device: str) -> Any:
    named = f"{document.source}: {quote(document.keys.get('architectures') or document.model_type)}"
    try:
        import torch

        from kgen.patcher.checkpoints import building
    except ImportError:
        raise KgenError(f"{named} takes transformers to build; install it") from None
    try:
        dtype = getattr(torch, document.dtype)
        return building.build(document.model_type, document.raw, dtype, device)
    except Exception as error:
        raise KgenError(
            f"{named} is nothing that transformers can build: {describe(error)}"
        ) from error
