"""A layer of a model in which some layers have attention, and the others a recurrent mixer."""

from dataclasses import dataclass
from typing import Any

from .layer import Layer
from .parts import Binder


@dataclass
class HybridLayer(Layer):
    recurrent: str = "linear_attn"  # the attribute that such a layer has in the place of attention

    def bind(self, binder: Binder) -> None:
        if getattr(binder.module, self.recurrent, None) is not None:
            self.mixer_branch = self.mixer_branch._replace(body=self.recurrent)
        super().bind(binder)

    def is_passed_on(self, given: dict[str, Any], received: dict[str, Any]) -> bool:
        """A recurrent mixer takes no positions, and may know the cache by another name."""
        if self.mixer.kind != "recurrent":
            return super().is_passed_on(given, received)
        return {*received.values()} == {given[name] for name in given if "position" not in name}

    def returned(self, y: Any) -> Any:
        return y if self.mixer.kind == "recurrent" else super().returned(y)
