"""Which of a call's logits processors, stopping criteria and streamer run a user's own code.

Such code may read or change anything that it can reach, so the loop takes fewer shortcuts.
"""

from typing import Any, NamedTuple

from .. import guard

# These of transformers' own call a user's function or a model.
_CALLING_OUT = (
    "PrefixConstrainedLogitsProcessor",
    "UnbatchedClassifierFreeGuidanceLogitsProcessor",
)


class Custom(NamedTuple):
    processor: bool
    criterion: bool
    streamer: bool


def find_custom(processors: Any, criteria: Any, streamer: Any) -> Custom:
    return Custom(
        processor=any(stock_name(each) in (None, *_CALLING_OUT) for each in processors),
        criterion=not all(map(stock_name, criteria)),
        streamer=streamer is not None
        and not guard.class_name(streamer, "put", "on_finalized_text"),
    )


def stock_name(callback: object) -> str | None:
    """Of a processor's or a criterion's class, if that is transformers' own."""
    return guard.class_name(callback, "__call__")
