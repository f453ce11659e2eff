"""Whether the kernels of `generate` would give what transformers' recurrent mixers give."""

import sys
from collections.abc import Sequence
from typing import Any

from ..guard import is_function

_MASK = "create_recurrent_attention_mask"


def fallback_reason(layers: Sequence[tuple[Any, Any, Any]]) -> str | None:
    """Transformers' own gives no mask for one token, nor for a prompt without padding."""
    function = getattr(sys.modules[type(layers[0][1]).__module__], _MASK, None)
    return None if is_function(function, _MASK) else f"{_MASK} was replaced"
