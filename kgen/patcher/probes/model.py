"""A whole language model around its layers, and its loss."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..architectures import Architecture
from . import comparison, copies
from .copies import BATCH, HIDDEN, TOKENS, VOCABULARY

_IGNORED = -100
_NO_EXTRAS = {"return_dict": True, "output_attentions": False, "output_hidden_states": False}
_SETTINGS: dict[str, Any] = _NO_EXTRAS | {
    "output_router_logits": False,
    "_attn_implementation": "eager",
}


def require_loss(model: Any, architecture: Architecture, loss: Callable[..., Any]) -> None:
    """From the last hidden states to the loss, with each argument that the kernel takes over."""

    def probe() -> None:
        backbone, head = _Backbone(), copies.Linear(HIDDEN, VOCABULARY, bias=False)
        twin = copies.small(model, {"model": backbone, "lm_head": head}, **_SETTINGS)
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


def require_model(model: Any, architecture: Architecture, path: str) -> None:
    """From tokens to logits, as the loop of `generate` joins them. `path` leads to its layers."""

    def probe() -> None:
        backbone, is_text_only = model.get_submodule(path), path == "model"
        layers, embedding = [_Layer() for _ in backbone.layers], _Embedding()
        children = {"layers": nn.ModuleList(layers), "embed_tokens": embedding}
        inner = copies.small(backbone, children | {"rotary_emb": _Rotary()}, **_SETTINGS)
        outer = inner
        if not is_text_only:
            outer = copies.small(model.model, {"language_model": inner}, **_SETTINGS)
        head = copies.Linear(HIDDEN, VOCABULARY, bias=False)
        twin = copies.small(model, {"model": outer, "lm_head": head}, **_SETTINGS)
        ids = torch.arange(BATCH * TOKENS).view(BATCH, TOKENS)
        x = embedding(ids) * (backbone.embedding_multiplier if architecture.multipliers else 1)
        for layer in layers[: backbone.config.num_hidden_layers]:
            x = layer(x)
        expected = head(inner.norm(x))
        if is_text_only:
            expected = _scaled(expected, *architecture.after_the_head(model.config))
        comparison.require_close(
            "its result", twin(input_ids=ids, use_cache=False).logits, expected
        )

    comparison.require(model, probe)


def _scaled(logits: torch.Tensor, divisor: float, cap: float | None) -> torch.Tensor:
    return logits / divisor if cap is None else (logits / divisor / cap).tanh() * cap


class _Backbone(nn.Module):
    states: torch.Tensor

    def forward(self, *_: Any, **__: Any) -> Any:
        outputs = sys.modules["transformers.modeling_outputs"]
        return outputs.BaseModelOutputWithPast(last_hidden_state=self.states)


class _Embedding(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = copies.random(VOCABULARY, HIDDEN) * torch.logspace(-1, 4, VOCABULARY)[:, None]

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.weight[ids]


class _Rotary(nn.Module):
    def forward(self, *_: Any, **__: Any) -> Any:
        return None, None


class _Layer(nn.Module):
    """It keeps its input's size, so that a hundred of them can follow each other."""

    def __init__(self) -> None:
        super().__init__()
        self.shift = copies.random(HIDDEN)

    def forward(self, hidden_states: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        return hidden_states.roll(1, -1) + self.shift
