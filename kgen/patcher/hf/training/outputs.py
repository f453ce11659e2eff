"""What a model returns when the head and the loss ran as one kernel."""

from collections import OrderedDict
from dataclasses import dataclass

from transformers.modeling_outputs import CausalLMOutputWithPast


@dataclass
class OutputWithoutLogits(CausalLMOutputWithPast):
    """`logits` is None, and keeps its place. transformers would let the later outputs move up.

    It is a class since accelerate, DDP and FSDP2 each build an output again from its type.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        later = [name for name in self.keys() if name not in ("loss", "logits")]
        self["logits"] = self.logits
        for name in later:
            OrderedDict.move_to_end(self, name)
