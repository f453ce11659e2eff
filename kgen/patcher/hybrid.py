"""A layer of a model in which some layers have attention, and the others a recurrent mixer."""

from typing import Any

from .layer import Layer
from .parts import Binder

_RECURRENT = "linear_attn"


class HybridLayer(Layer):
    def bind(self, binder: Binder) -> None:
        if hasattr(binder.module, _RECURRENT):
            self.mixer_branch = self.mixer_branch._replace(body=_RECURRENT)
        super().bind(binder)

    def is_passed_on(self, given: dict[str, Any], received: dict[str, Any]) -> bool:
        """A recurrent mixer takes no positions, and may know the cache by another name."""
        if self.mixer_branch.body != _RECURRENT:
            return super().is_passed_on(given, received)
        return {*received.values()} == {given[name] for name in given if "position" not in name}

    def returned(self, y: Any) -> Any:
        return y if self.mixer_branch.body == _RECURRENT else super().returned(y)
