"""No setting changes what such a layer does to its tokens."""

from typing import Any


def fallback_reason(layers: Any) -> None:
    return None
