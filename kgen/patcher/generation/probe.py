"""Checks that transformers computes, around its layers, what the loop takes it to compute.

A vendored folder outlives the release that it was written for. So the model's own code runs once,
on the CPU and in float64, on copies of its modules that have small weights and no layers' work.
That costs no GPU time, leaves nothing to rounding, and changes nothing in the model.
"""

import copy
from functools import partial
from typing import Any

import torch
from torch import nn

from .decoder import Decoder, capped

_TOKENS, _WINDOW = 6, 3
_FIRST_POSITION = 2


def mismatch(decoder: Decoder, model: Any) -> str | None:
    with torch.device("cpu"), torch.autocast("cpu", enabled=False), torch.no_grad():
        try:
            part = _Probe(decoder, model).differing_part()
        except Exception as error:  # code that is not what we know may fail in any way
            return f"a probe of its forward raised {type(error).__name__}"
    return part and f"transformers computes its {part} in another way than the loop"


class _Probe:
    def __init__(self, decoder: Decoder, model: Any) -> None:
        self._decoder, self._random = decoder, torch.Generator().manual_seed(0)
        self._model = _stand_in(model)
        self._backbone = backbone = _unshare(self._model, decoder.path)
        width, configs = decoder.sizes.hidden, dict[int, Any]()
        for name in ("embed_tokens", "rotary_emb", "norm"):
            _unshare(backbone, name)
        for index in range(len(_unshare(backbone, "layers"))):
            _unshare(backbone.layers, str(index))
        for owner in (self._model, self._model.model, backbone):
            owner.config = _for_probing(copy.deepcopy(owner.config, configs))

        backbone.embed_tokens._parameters["weight"] = self._normal(_TOKENS, width)
        backbone.embed_tokens.padding_idx = None
        backbone.norm._parameters["weight"] = self._normal(width)
        self._model.lm_head = head = nn.Linear(width, _TOKENS, bias=False, device="meta")
        # The logits range from where a cap does nothing to where it does much.
        scales = torch.logspace(-1, 2, _TOKENS, dtype=torch.float64)[:, None] / width**0.5
        head._parameters["weight"] = self._normal(_TOKENS, width) * scales
        # And the last norm's inputs from where its eps decides to where it does not.
        scales = torch.logspace(-4, 1, _TOKENS, dtype=torch.float64)[:, None]
        self._outputs = [self._normal(1, _TOKENS, width) * scales for _ in backbone.layers]

    def differing_part(self) -> str | None:
        decoder, model, backbone = self._decoder, self._model, self._backbone
        tokens = torch.arange(_TOKENS)[None]
        positions = tokens + _FIRST_POSITION
        logits, calls = self._forward(tokens, positions)
        factor, divisor, cap = decoder.multipliers(model)

        if [index for index, _, _ in calls] != list(range(len(backbone.layers))):
            return "order of layers"
        inputs = [backbone.embed_tokens(tokens) * factor, *self._outputs[:-1]]
        if (axes := decoder.architecture.position_axes) > 1:
            positions = positions.expand(axes, 1, -1)
        for (index, x, keywords), attention in zip(calls, decoder.attentions(model), strict=True):
            if not _is_close(x, inputs[index]):
                return "layers' inputs" if index else "embedding"
            if not torch.equal(keywords["attention_mask"][0, 0] == 0, _visible(attention.window)):
                return "attention mask"
            if (kind := attention.rope) is not None:
                expected = backbone.rotary_emb(x, positions, *[kind] * bool(kind))
                if not all(map(_is_close, keywords["position_embeddings"], expected)):
                    return "rotary embedding"
        if not _is_close(logits, capped(self._uncapped_logits() / divisor, cap)):
            return "logits"
        return None if self._attends_alike() else "attention"

    def _forward(self, tokens: torch.Tensor, positions: torch.Tensor) -> tuple[Any, list[Any]]:
        """The logits, and each layer's number with what it was called with."""
        calls = []

        def record(index: int, hidden_states: torch.Tensor, **keywords: Any) -> torch.Tensor:
            calls.append((index, hidden_states, keywords))
            return self._outputs[index].clone()

        for index, layer in enumerate(self._backbone.layers):
            layer.forward = partial(record, index)
        outputs = self._model(tokens, position_ids=positions, use_cache=False, return_dict=True)
        return outputs.logits, calls

    def _uncapped_logits(self) -> torch.Tensor:
        """As the head's kernel defines them."""
        x, offset = self._outputs[-1], int(self._decoder.architecture.gemma_style)
        x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self._decoder.sizes.eps)
        return torch.matmul(x * (self._backbone.norm.weight + offset), self._model.lm_head.weight.T)

    def _attends_alike(self) -> bool:
        """Whether the eager function computes what the attention kernel does."""
        module, sizes = self._backbone.layers[0].self_attn, self._decoder.sizes
        groups, cap = module.num_key_value_groups, self._decoder.attentions(self._model)[0].soft_cap
        q = self._normal(1, 2 * groups, 1, sizes.head_dim)
        k, v = self._normal(2, 1, 2, _TOKENS, sizes.head_dim)
        scale, options = sizes.head_dim**-0.5, {"softcap": cap} if cap else {}
        attend = self._decoder.modeling.eager_attention_forward
        mixed = attend(module, q, k, v, None, scaling=scale, dropout=0.0, **options)[0]
        k, v = (each.repeat_interleave(groups, 1) for each in (k, v))
        weights = capped(q @ k.mT * scale, cap or None).softmax(-1)
        return _is_close(mixed.transpose(1, 2), weights @ v)

    def _normal(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self._random, dtype=torch.float64)


def _stand_in(module: Any) -> Any:
    """A copy without its hooks and wrappers, and with buffers of its own. It shares the rest."""
    twin = object.__new__(type(module))
    vars(twin).update(
        (name, value)
        for name, value in vars(module).items()
        if not callable(getattr(type(module), name, None))
    )
    nn.Module.__init__(twin)
    twin.training, twin._compiled_call_impl = False, None
    twin._modules.update(module._modules)
    twin._parameters.update(module._parameters)
    for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
        twin._buffers[name] = buffer.to("cpu", copy=True)
    return twin


def _unshare(module: Any, path: str) -> Any:
    """Put stand-ins all along the path, and return the last."""
    for name in path.split("."):
        module._modules[name] = _stand_in(module._modules[name])
        module = module._modules[name]
    return module


def _for_probing(config: Any) -> Any:
    """So that masks are made in full, windows show in a few tokens, and nothing is recorded."""
    for each in (config, config.get_text_config()):
        each._attn_implementation = "eager"
        each.output_attentions = each.output_hidden_states = each.output_router_logits = False
        if getattr(each, "sliding_window", None):
            each.sliding_window = _WINDOW
    return config


def _visible(window: int) -> torch.Tensor:
    causal = torch.ones(_TOKENS, _TOKENS, dtype=torch.bool).tril()
    return causal.triu(1 - window) if window else causal


def _is_close(got: torch.Tensor, expected: torch.Tensor) -> bool:
    """Each row, relative to its own size."""
    if got.shape != expected.shape:
        return False
    return bool(((got - expected).norm(dim=-1) <= 1e-4 * expected.norm(dim=-1)).all())
