"""transformers keeps the latents as one head's keys, and the turned keys as its values."""

from ..attention.cache import LAYERS, fallback_reason, give_back, is_empty, limit, restorer, take

__all__ = ["LAYERS", "fallback_reason", "give_back", "is_empty", "limit", "restorer", "take"]
