"""The names and numbers in the template of a mixture of experts."""

from typing import Any

from kgen.families.moe.parameters import MoeParameters
from kgen.kit.family import next_power_of_two


def variables(p: MoeParameters) -> dict[str, Any]:
    return {
        "arguments": list(p.signature.arguments),
        "logits": p.experts + p.shared_expert,
        "few_tokens": p.few_tokens,
        "padded_experts": next_power_of_two(p.experts),
        "padded_top_k": next_power_of_two(p.top_k),
        "addends": ["logits", "shared"] * p.shared_expert + ["residual"],
        "precision": ', input_precision="ieee"' * (p.dtype.itemsize == 4),
    }
