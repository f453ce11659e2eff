"""What the tests of `generate` share."""

import pytest
import torch

transformers = pytest.importorskip("transformers")

GREEDY = {"max_new_tokens": 4, "do_sample": False}
EVERYTHING = {"return_dict_in_generate": True, "output_logits": True}
WINDOWS = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}


def step_count(patch, layers=2):
    return (
        sum(n for name, n in patch.calls.items() if name.startswith("decode_attention")) // layers
    )


def cache_of(output):
    return output["cache" if "cache" in output else "past_key_values"]


def with_cache(cache):
    is_renamed = "cache" in transformers.generation.GenerateDecoderOnlyOutput.__dataclass_fields__
    return {"cache" if is_renamed else "past_key_values": cache}


def assert_same_cache(got, expected):
    assert got.get_seq_length() == expected.get_seq_length()
    for ours, theirs in zip(got.layers, expected.layers, strict=True):
        # What a padding token attends to is not defined.
        last = slice(-(min(theirs.keys.shape[2], expected.get_seq_length() - 2)), None)
        assert ours.keys.shape == theirs.keys.shape
        for a, b in ((ours.keys, theirs.keys), (ours.values, theirs.values)):
            torch.testing.assert_close(a[:, :, last], b[:, :, last], rtol=1e-3, atol=1e-3)


def assert_same_output(got, expected):
    assert got.keys() == expected.keys() and torch.equal(got.sequences, expected.sequences)
    for name in got.keys() & {"logits", "scores"}:
        torch.testing.assert_close(got[name], expected[name], rtol=1e-3, atol=1e-3)
    assert_same_cache(cache_of(got), cache_of(expected))


def assert_generates_alike(model, plain, **options):
    options = GREEDY | EVERYTHING | options
    assert_same_output(model.generate(**options), plain.generate(**options))
