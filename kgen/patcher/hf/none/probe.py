"""Such a layer ignores masks and positions, so any that it is given will do."""

from typing import Any


def probe_call(mixer: Any, module: Any, given: Any, rotary: Any) -> None:
    return None
