"""Whether a call of `generate` can do without transformers' cache, and its rows without padding."""

from typing import Any

import numpy as np
import torch

from ..generation import caches
from ..generation.steps import PLAIN_KEYWORDS, Steps

_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")  # which are 0 for text


def unpadded(steps: Steps, input_ids: torch.Tensor, config: Any) -> list[Any] | None:
    """None if a contiguous cache serves it better, or if it is more than left-padded text."""
    is_better = len(input_ids) > 1 or steps.snapshot.dtype != steps.snapshot.like.dtype
    return text(steps, input_ids) if is_better and not config.return_dict_in_generate else None


def text(steps: Steps, input_ids: torch.Tensor) -> list[Any] | None:
    """Each row without its padding, if that is all that the model is given."""
    model, keywords, (rows, length) = steps.snapshot, steps.keywords, input_ids.shape
    cache, given = next(iter(steps.cache.values())), steps.given
    if (
        caches.is_passed_in(cache)
        or caches.fallback_reason(model._replace(dtype=model.like.dtype), cache, rows)
        or cache.get_seq_length()
        or not given <= {*PLAIN_KEYWORDS, *_TOKEN_TYPES}
        or any(keywords[name].any() for name in given.intersection(_TOKEN_TYPES))
        or length <= steps.restart <= steps.max_length
    ):
        return None
    mask, positions = keywords.get("attention_mask"), steps.positions(rows).cpu().numpy()
    ids = input_ids.cpu().numpy()
    is_text = np.ones(ids.shape, bool) if mask is None else mask.cpu().numpy() != 0
    if is_text.shape != ids.shape or positions.shape[-1] != length or length == 0:
        return None
    counted = np.arange(length) - (length - is_text.sum(1, keepdims=True))
    is_known = (ids >= 0) & (ids < len(model.embedding.weight))
    is_usual = np.where(is_text, (positions == counted) & is_known, counted < 0).all()
    if not (is_usual and is_text[:, -1].all()):
        return None
    return [row[own] for row, own in zip(ids, is_text, strict=True)]
