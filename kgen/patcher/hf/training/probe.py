"""The probe of a language model's head and its loss."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ... import probes
from ...decoder import Scaling
from ...probes import BATCH, HIDDEN, TOKENS, VOCABULARY
from . import outputs

IGNORED = -100


def probe(scaling: Scaling, loss: Callable[..., Any], model: Any) -> None:
    """From the last hidden states to the loss, with each argument that the kernel takes over."""
    backbone, head = probes.unseen(_Backbone()), probes.Linear(HIDDEN, VOCABULARY, bias=False)
    twin = probes.small(model, model=backbone, lm_head=head, return_dict=True)
    twin.training, twin.loss_function = True, loss
    labels = torch.tensor([[1, 0, IGNORED], [3, VOCABULARY - 1, 5]])
    shifted = torch.cat([labels[:, 1:], torch.full((BATCH, 1), IGNORED)], 1)
    calls: list[dict[str, Any]] = [{}, {"num_items_in_batch": 7}, {"shift_labels": labels}]
    for gain, given in zip((1.0, 100.0, 10.0), calls, strict=True):
        backbone.states = probes.random(BATCH, TOKENS, HIDDEN) * gain
        logits, targets = scaling.apply(head(backbone.states)), given.get("shift_labels", shifted)
        kept = targets != IGNORED
        total = -logits.log_softmax(-1)[kept].gather(1, targets[kept][:, None]).sum()
        output = twin(input_ids=labels.clamp(min=0), labels=labels, **given)
        if type(output) not in outputs.without_logits(model):
            raise probes.MismatchError(f"it returns a {type(output).__name__}")
        expected = total / given.get("num_items_in_batch", kept.sum())
        probes.require_close("its loss", output.loss[None], expected[None])


class _Backbone(nn.Module):
    states: torch.Tensor

    def forward(self, *_: Any, **__: Any) -> Any:
        return _States([self.states])


class _States(list[torch.Tensor]):
    """A backbone's output, in which all that a model only passes on is None."""

    def __getattr__(self, name: str) -> torch.Tensor | None:
        return self[0] if name == "last_hidden_state" else None
