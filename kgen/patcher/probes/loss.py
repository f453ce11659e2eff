"""A language model's head and its loss."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..architectures import Architecture
from . import comparison, copies
from .copies import BATCH, HIDDEN, VOCABULARY

_IGNORED = -100


def require_loss(model: Any, architecture: Architecture, loss: Callable[..., Any]) -> None:
    """From the last hidden states to the loss, with each argument that the kernel takes over."""

    def probe() -> None:
        backbone, head = _Backbone(), copies.Linear(HIDDEN, VOCABULARY, bias=False)
        twin = copies.small(model, {"model": backbone, "lm_head": head}, return_dict=True)
        copies.in_mode(twin, training=True).loss_function = loss
        labels = torch.tensor([[1, 0, _IGNORED], [3, VOCABULARY - 1, 5]])
        shifted = torch.cat([labels[:, 1:], torch.full((BATCH, 1), _IGNORED)], 1)
        calls: tuple[dict[str, Any], ...] = (
            {},
            {"num_items_in_batch": 7},
            {"shift_labels": labels},
        )
        for gain, given in zip((1.0, 100.0, 10.0), calls, strict=True):
            backbone.states, targets = copies.rows(gain), given.get("shift_labels", shifted)
            logits = _scaled(head(backbone.states), *architecture.after_the_head(model.config))
            kept = targets != _IGNORED
            total = -logits.log_softmax(-1)[kept].gather(1, targets[kept][:, None]).sum()
            output = twin(input_ids=labels.clamp(min=0), labels=labels, **given)
            if type(output).__name__ != "CausalLMOutputWithPast":
                raise comparison.MismatchError(f"it returns a {type(output).__name__}")
            expected = total / given.get("num_items_in_batch", kept.sum())
            comparison.require_close("its loss", output.loss[None], expected[None])

    comparison.require(model, probe)


def _scaled(logits: torch.Tensor, divisor: float, cap: float | None) -> torch.Tensor:
    return logits / divisor if cap is None else (logits / divisor / cap).tanh() * cap


class _Backbone(nn.Module):
    states: torch.Tensor

    def forward(self, *_: Any, **__: Any) -> Any:
        outputs = sys.modules["transformers.modeling_outputs"]
        return outputs.BaseModelOutputWithPast(last_hidden_state=self.states)
