"""The kernels from Hugging Face's hub that `from_pretrained` puts into a model unasked.

Those of transformers' own choice compute what their modules' classes do. Any other may not.
"""

import sys
from collections.abc import Iterator
from types import MethodType
from typing import Any

from ...tracing import untraced


def is_default_kernel(module: Any, forward: Any) -> bool:
    return isinstance(forward, MethodType) and _is_default(type(module), forward.__func__)


def replaced_function(module: Any) -> str | None:
    """A module keeps its own stand-ins for functions like `apply_rotary_pos_emb`."""
    for name, function in module.__dict__["_kernel_funcs"].items():
        forward = function.__dict__.get("forward")
        if forward is not None and not is_default_kernel(function, forward):
            return f"{name} was replaced"
    return None


@untraced
def _is_default(kind: Any, function: Any) -> bool:
    if not hasattr(kind, "kernel_layer_name"):
        return False
    if function is kind.forward:
        return True
    chooser = sys.modules.get("transformers.integrations.hub_kernels")
    defaults: Any = getattr(chooser, "get_kernel_mapping_transformers", dict)()
    loaded = sys.modules["kernels"].replace_kernel_forward_from_hub.__globals__["_CACHED_LAYER"]
    layers = (loaded.get(each) for each in _leaves(defaults.get(kind.kernel_layer_name)))
    return any(layer is not None and layer.forward is function for layer in layers)


def _leaves(value: Any) -> Iterator[Any]:
    """A mapping has its repositories by device, and may have those by mode."""
    if isinstance(value, dict):
        for each in value.values():
            yield from _leaves(each)
    else:
        yield value
