"""What a model returns when the head and the loss ran as one kernel."""

import functools
import sys
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any


def without_logits(model: Any) -> dict[type, type]:
    """For each class of output that its file names, one in which `logits` is None."""
    names = vars(sys.modules[type(model).__module__]).items()
    return {
        kind: _subclass(kind) for name, kind in names if name.endswith("CausalLMOutputWithPast")
    }


@functools.cache
def _subclass(kind: Any) -> type:
    @dataclass
    class OutputWithoutLogits(kind):  # type: ignore[misc]
        """`logits` keeps its place. transformers would let the later outputs move up.

        It is a class since accelerate, DDP and FSDP2 each build an output again from its type.
        """

        def __post_init__(self) -> None:
            super().__post_init__()
            later = [name for name in self.keys() if name not in ("loss", "logits")]
            self["logits"] = self.logits
            for name in later:
                OrderedDict.move_to_end(self, name)

    # Pickle and torch's pytrees know a class by its name.
    OutputWithoutLogits.__qualname__ = name = f"{kind.__name__}WithoutLogits"
    OutputWithoutLogits.__name__, globals()[name] = name, OutputWithoutLogits
    return OutputWithoutLogits
