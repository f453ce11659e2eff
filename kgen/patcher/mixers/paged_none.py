"""A layer without a mixer has no pages either."""

from typing import Any

from .none import NoMixer


class Paged(NoMixer):
    base, checks_at_once = NoMixer, True

    def __init__(self, mixer: Any) -> None:
        self.mixer, self.kernels, self.draft_kernels = mixer, dict[str, str](), dict[str, str]()
