"""Code that a user replaced, or that a newer transformers changed, is never skipped."""

import functools
import inspect
import operator
import sys
from pathlib import Path
from types import CodeType

import pytest
import torch
import torch.nn.functional as F
from generating import (
    GREEDY,
    WINDOWS,
    assert_generates_alike,
    step_count,
    transformers,
    with_cache,
)

import kgen
from kgen.patcher.hf.attention import loop
from kgen.patcher.hf.generation import probe

llama = pytest.importorskip("transformers.models.llama.modeling_llama")


@pytest.fixture
def ids(device):
    return torch.tensor([[7, 11, 3, 8, 4]], device=device)


def counting(function, calls):
    @functools.wraps(function)
    def counted(*arguments, **keywords):
        calls.append(1)
        return function(*arguments, **keywords)

    return counted


@pytest.mark.parametrize(
    ("owner", "name", "implementation"),
    [
        (transformers.AttentionInterface._global_mapping, "sdpa", "sdpa"),
        (transformers.AttentionMaskInterface._global_mapping, "eager", "eager"),
        (llama, "eager_attention_forward", "eager"),
        (llama, "repeat_kv", "eager"),
        (llama, "create_causal_mask", "sdpa"),
        (transformers.masking_utils, "causal_mask_function", "eager"),
        (F, "scaled_dot_product_attention", "sdpa"),
        (transformers.DynamicCache, "update", "sdpa"),
        (transformers.DynamicLayer, "update", "sdpa"),
        (transformers.GenerationMixin, "_prefill", "sdpa"),
    ],
)
def test_a_function_that_was_replaced_before_patch_is_called_as_often(
    owner, name, implementation, pair, ids, monkeypatch
):
    calls = []
    if isinstance(owner, dict):
        monkeypatch.setitem(owner, name, counting(owner[name], calls))
    else:
        monkeypatch.setattr(owner, name, counting(getattr(owner, name), calls))
    model, patch, plain = pair(num_hidden_layers=1, attn_implementation=implementation)
    model.generate(ids, max_new_tokens=1)  # which may probe
    counts = []
    for each in (model, plain):
        calls.clear()
        each.generate(ids, max_new_tokens=2)
        counts.append(len(calls))
    assert counts[0] == counts[1] > 0 and any("replaced" in each for each in patch.fallbacks)


class DynamicLayer(transformers.DynamicLayer):
    """A namesake."""

    def update(self, keys, values, *others, **keywords):
        return super().update(keys, -values, *others, **keywords)


@pytest.mark.parametrize("way", ["subclass", "instance"])
def test_a_caches_own_update_is_used(way, pair, ids):
    model, patch, plain = pair()

    def generate(each):
        cache = transformers.DynamicCache(config=each.config)
        if way == "subclass":
            cache.layers[0] = DynamicLayer()
        else:
            update = cache.layers[0].update
            cache.layers[0].update = lambda keys, values, *_, **__: update(keys, -values)
        each.generate(ids, max_new_tokens=2, **with_cache(cache))
        return [layer.values for layer in cache.layers]

    torch.testing.assert_close(generate(model), generate(plain), rtol=1e-3, atol=1e-3)
    assert any("its cache" in reason for reason in patch.fallbacks)


def test_one_layer_that_is_not_causal(pair, ids):
    model, patch, plain = pair()
    for each in (model, plain):
        each.model.layers[0].self_attn.is_causal = False
    assert_generates_alike(model, plain, input_ids=ids, max_new_tokens=1)
    assert "its attention is not causal" in patch.fallbacks


def test_every_attention_that_transformers_has_a_mask_for_is_known():
    names = transformers.AttentionMaskInterface._global_mapping
    assert "flash_attention_4" in names
    assert {name: loop.replaced_function(llama, name) for name in names} == dict.fromkeys(names)


def rewrite(monkeypatch, function, old, new):
    """As a new release would: the function stays the very same, but has other code."""
    function = inspect.unwrap(function)
    path, name = function.__code__.co_filename, function.__code__.co_qualname
    source = Path(path).read_text()
    assert old in source
    found = [compile(source.replace(old, new), path, "exec")]
    for code in found:
        found += [each for each in code.co_consts if isinstance(each, CodeType)]
    (code,) = (each for each in found if each.co_qualname == name)
    monkeypatch.setattr(function, "__code__", code)


@pytest.mark.parametrize(
    ("function", "old", "new", "part"),
    [
        ("Gemma2Model.forward", "hidden_states = inputs_embeds", "\\g * 1.01", "embedding"),
        ("Gemma2Model.forward", "self.norm(hidden_states)", "\\g + 0.01", "logits"),
        ("Gemma2ForCausalLM.forward", "torch.tanh(logits)", "torch.tanh(logits * 1.01)", "logits"),
        ("Gemma2Model.forward", "self.config.layer_types[i]", "self.config.layer_types[0]", "mask"),
        ("Gemma2Model.forward", "self.rotary_emb(hidden_states, position_ids", "\\g * 2", "rotary"),
        ("eager_attention_forward", "torch.tanh(attn_weights)", "attn_weights", "attention"),
    ],
)
def test_a_release_with_other_math_falls_back(
    function, old, new, part, tiny_model, ids, monkeypatch
):
    options = {"attn_logit_softcapping": 0.5, "attn_implementation": "eager", **WINDOWS}
    model, plain = (tiny_model("gemma2", **options) for _ in range(2))
    found = operator.attrgetter(function)(sys.modules[type(model).__module__])
    rewrite(monkeypatch, found, old, new.replace("\\g", old))
    patch = kgen.patch(model)
    assert_generates_alike(model, plain, input_ids=ids, max_new_tokens=1)
    (reason,) = patch.fallbacks
    assert part in reason and "another way" in reason


def test_the_probe_runs_once_and_leaves_no_trace(pair, ids, monkeypatch):
    rope = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0}
    model, patch, plain = pair(
        "mistral", torch.bfloat16, rope_parameters=rope, max_position_embeddings=6
    )
    calls, state, config = [], torch.get_rng_state(), model.config.to_dict()
    monkeypatch.setattr(probe, "mismatch", counting(probe.mismatch, calls))
    for _ in range(2):
        model.generate(ids[:, :2], **GREEDY | {"max_new_tokens": 1})
    assert len(calls) == 1 and not patch.fallbacks and step_count(patch) == 0
    assert torch.equal(torch.get_rng_state(), state) and model.config.to_dict() == config
    assert model.config._attn_implementation == plain.config._attn_implementation
    torch.testing.assert_close(dict(model.named_buffers()), dict(plain.named_buffers()))
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
