"""Gemma 4, gpt-oss, GLM, DeepSeek, Nemotron and their like, beside transformers' own."""

import copy

import pytest
import torch
from current_models import CONFIGS, slow_except
from generating import (
    EVERYTHING,
    GREEDY,
    EndsAt,
    assert_same_scores,
    cache_of,
    left_padded,
    tokens_in_forwards,
    transformers,
    with_cache,
)
from torch.overrides import TorchFunctionMode

import kgen as library
from kgen.patcher.engine import session
from kgen.patcher.engine.paged import scheduler

pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.fixture
def pair(current_model):
    def build(name, **options):
        model = current_model(name, **options)
        plain = copy.deepcopy(model)
        return model, library.patch(model, strict=True), plain

    return build


@pytest.fixture
def ids(device):
    return torch.tensor([[0, 0, 5, 9, 12], [7, 11, 3, 8, 4]], device=device)


def held(cache):
    """What a padding token attends to is not defined, so only the last keys count."""
    return [
        (layer.keys.shape, layer.keys[:, :, -3:], layer.values[:, :, -3:])
        if getattr(layer, "keys", None) is not None
        else [[*filter(torch.is_tensor, getattr(layer, name, {}).values())] for name in _STATES]
        for layer in cache.layers
    ]


_STATES = ("conv_states", "recurrent_states")


def assert_same(got, expected):
    assert torch.equal(got.sequences, expected.sequences)
    ours, theirs = ((each.logits, held(cache_of(each))) for each in (got, expected))
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", CONFIGS)
def test_each_way_of_generating(name, pair, ids, device, monkeypatch, small_pages):
    operations, forward, steps = set(), session.Session._forward, []

    class Operations(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            operations.add(function.__name__)
            return function(*arguments, **keywords or {})

    def watched(self, model, call, launch):
        steps.append(call is self._step)
        with Operations() if call is self._step else torch.no_grad():
            return forward(self, model, call, launch)

    def converse(model):
        options = GREEDY | EVERYTHING | with_cache(transformers.DynamicCache(config=model.config))
        past = model.generate(ids, attention_mask=ids != 0, **options | {"max_new_tokens": 2})
        both = torch.cat([past.sequences, ids[:, 1:4]], dim=1)
        return model.generate(both, attention_mask=both != 0, **options | {"max_new_tokens": 2})

    monkeypatch.setattr(session.Session, "_forward", watched)
    model, _, plain = pair(name)
    assert_same(converse(model), converse(plain))
    assert steps == [True, True] and "embedding" in operations
    assert not operations & {"linear", "conv1d", "scaled_dot_product_attention", "rsqrt", "matmul"}

    alone = {"input_ids": ids[1:], **EVERYTHING, "max_new_tokens": 2}
    assert_same(model.generate(**alone), plain.generate(**alone))
    assert steps[2:] == [False, True]

    many = left_padded([range(1, 19), [5, 9], [5, 9]], device) | {"max_new_tokens": 3}
    with tokens_in_forwards() as sizes:
        assert_same_scores(model, plain, many | {"stopping_criteria": [EndsAt(21, 21, 21)]})
    assert sizes[:2] == [20, 3]


@pytest.mark.parametrize("name", slow_except("gemma4_text small"))
def test_a_prefills_chunk_in_which_no_prompt_ends(name, pair, device, monkeypatch, small_pages):
    monkeypatch.setattr(scheduler, "CHUNK", 5)
    model, _, plain = pair(name)
    with tokens_in_forwards() as sizes:
        assert_same_scores(
            model, plain, left_padded([range(1, 8), [5]], device) | {"max_new_tokens": 1}
        )
    assert sizes == [5, 3]
