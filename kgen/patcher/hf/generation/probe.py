"""Checks that transformers computes, around its layers, what the decoder takes it to compute."""

import copy
from functools import partial
from typing import Any

import torch

from ... import probes, rope
from ...engine import Snapshot
from ...probes import HIDDEN, small
from ..context import adapter

_TOKENS, _WINDOW, _FIRST_POSITION = 6, 3, 2


def mismatch(model: Snapshot) -> str | None:
    difference = probes.mismatch(partial(_probe, model))
    return difference and f"transformers computes in another way than the loop: {difference}"


def _probe(model: Snapshot) -> None:
    """A small copy of the model runs, whose layers only note what they are given."""
    decoder, twin, calls = model.decoder, _small(model), list[Any]()
    backbone = twin.get_submodule(decoder.backbone)
    # The last norm's inputs range from where its eps decides to where it does not.
    scales = torch.logspace(-4, 1, _TOKENS, dtype=torch.float64)[:, None]
    outputs = [probes.random(1, _TOKENS, HIDDEN) * scales for _ in backbone.layers]

    def record(index: int, hidden_states: torch.Tensor, *others: Any, **given: Any) -> Any:
        calls.append((index, hidden_states, given, others))
        return outputs[index].clone()

    for index, layer in enumerate(backbone.layers):
        layer.forward = partial(record, index)
    ids, scaling = torch.arange(_TOKENS)[None], decoder.scaling(twin)
    positions = ids + _FIRST_POSITION
    logits = twin(ids, position_ids=positions, use_cache=False, return_dict=True).logits

    if [index for index, *_ in calls] != list(range(len(outputs))):
        raise probes.MismatchError("the order of its layers differs")
    inputs = [getattr(backbone, decoder.embedding)(ids) * scaling.embedding, *outputs[:-1]]
    positions = positions.expand(axes, 1, -1) if (axes := decoder.position_axes) > 1 else positions
    for (index, x, given, _), layer in zip(calls, decoder.layers, strict=True):
        probes.require_close("a layer's input" if index else "its embedding", x, inputs[index])
        own = small(layer.mixer_of(model.backbone.layers[index]), config=backbone.config)
        rotary = model.rotary and partial(getattr(backbone, rope.name_in(backbone)), x, positions)
        adapter(layer.mixer.kind, "probe").probe_call(layer.mixer, own, given, rotary)
    decoder.probe_inputs(backbone, ids, [call[3] for call in calls])
    x = outputs[-1] * torch.rsqrt(outputs[-1].square().mean(-1, keepdim=True) + decoder.norm.eps)
    weight = getattr(backbone, decoder.final_norm).weight + decoder.norm.weight_offset
    expected = twin.lm_head(x * weight)
    probes.require_close("its logits", logits, scaling.apply(expected))


def _small(model: Snapshot) -> Any:
    configs: dict[int, Any] = {}

    def configured(module: Any, **given: Any) -> Any:
        """So that masks are made in full, windows show in a few tokens, and nothing is recorded."""
        config = copy.deepcopy(module.config, configs)
        for each in (config, config.get_text_config()):
            each._attn_implementation = "eager"
            each.output_attentions = each.output_hidden_states = each.output_router_logits = False
            if getattr(each, "sliding_window", None):
                each.sliding_window = _WINDOW
        return small(module, config=config, **given)

    own, decoder, weight = model.backbone, model.decoder, probes.random(_TOKENS, HIDDEN)
    children = decoder.stand_ins(own)
    children[rope.name_in(own)] = model.rotary and configured(model.rotary)
    children[decoder.embedding] = small(model.embedding, weight=weight, padding_idx=None)
    children[decoder.final_norm] = small(getattr(own, decoder.final_norm), weight=weight[0] + 1)
    inner = configured(own, layers=torch.nn.ModuleList(map(small, own.layers)), **children)
    if not model.decoder.is_text_only:
        inner = configured(model.module.model, language_model=inner)
    head = probes.Linear(HIDDEN, _TOKENS, bias=False)
    # The logits range from where a cap does nothing to where it does much.
    head.weight *= torch.logspace(-1, 2, _TOKENS, dtype=torch.float64)[:, None]
    return configured(model.module, model=inner, lm_head=head)
