"""The loop serves padding wherever it lies in a row."""

import pytest
import torch
from generating import EVERYTHING, GREEDY, WINDOWS, cache_of, step_count, transformers, with_cache

from kgen.patcher.engine import store


def assert_same(got, expected):
    """Here no padding comes first in its row, so even its keys and values are defined."""
    assert torch.equal(got.sequences, expected.sequences)
    states = [
        (each.logits, [(layer.keys, layer.values) for layer in cache_of(each).layers])
        for each in (got, expected)
    ]
    torch.testing.assert_close(*states, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("has_config", "tokens"), [(True, 3), (True, 7), (False, 5)], ids=["3", "7", "no windows"]
)
def test_padding_on_the_right_and_in_mid_row(has_config, tokens, pair, device):
    """The window passes over the padding, which then is overwritten or stays in the cache."""
    model, patch, plain = pair("qwen2", use_sliding_window=True, **WINDOWS | {"sliding_window": 6})
    ids = torch.tensor([[5, 9, 12, 7, 6, 0, 0], [7, 0, 3, 0, 0, 4, 8]], device=device)
    options = {"attention_mask": ids != 0, **GREEDY, **EVERYTHING, "max_new_tokens": tokens}
    caches = [transformers.DynamicCache(config=model.config if has_config else None) for _ in "12"]
    got = model.generate(ids, **options, **with_cache(caches[0]))
    assert_same(got, plain.generate(ids, **options, **with_cache(caches[1])))
    assert step_count(patch) == tokens - 1 and not patch.fallbacks


def test_a_batchs_second_turn_outgrows_its_cache(pair, device, monkeypatch):
    monkeypatch.setattr(store, "_FEWEST_STEPS", 2)
    monkeypatch.setattr(store, "_SPARE_SHARE", 1e-6)
    model, patch, plain = pair("gemma3_text", **WINDOWS | {"sliding_window": 7})
    first, second = torch.tensor([[[5, 9, 2], [7, 3, 8]], [[0, 0, 4], [6, 1, 9]]], device=device)

    def converse(each):
        options = GREEDY | EVERYTHING | with_cache(transformers.DynamicCache(config=each.config))
        past = each.generate(first, **options | {"max_new_tokens": 2}).sequences
        mask = torch.cat([torch.ones_like(past), second != 0], dim=1)
        return each.generate(torch.cat([past, second], dim=1), attention_mask=mask, **options)

    assert_same(converse(model), converse(plain))
    assert step_count(patch) == 4 and not patch.fallbacks
