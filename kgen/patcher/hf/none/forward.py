"""Nothing happens between the layer's input and its feed-forward."""

from typing import Any


def parse(mixer: Any, module: Any, x: Any, given: dict[str, Any]) -> str | None:
    return None if x.shape[-1:] == module.norm.weight.shape else "its input has the wrong shape"


def mix(mixer: Any, launch: Any, module: Any, x: Any, call: None) -> tuple[Any, None]:
    return x, None


def output(mixer: Any, module: Any, mixed: Any) -> Any:
    return mixed
