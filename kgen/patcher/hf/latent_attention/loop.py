"""Its module calls the same attention functions as any other."""

from ..attention.loop import fallback_reason

__all__ = ["fallback_reason"]
