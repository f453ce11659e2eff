"""What the tests of `generate` share."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch

from kgen.patcher.engine.paged.runner import Runner

transformers = pytest.importorskip("transformers")

GREEDY = {"max_new_tokens": 4, "do_sample": False}
EVERYTHING = {"return_dict_in_generate": True, "output_logits": True}
WINDOWS = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0}
# With all that sets an architecture apart turned on.
VARIANTS = {
    "llama": {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"},
    "mistral": {"sliding_window": 4},
    "ministral3": {
        "rope_parameters": YARN
        | {"original_max_position_embeddings": 3, "llama_4_scaling_beta": 1.0}
    },
    "ministral": WINDOWS,
    "olmo3": WINDOWS
    | {
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
            "full_attention": YARN | {"original_max_position_embeddings": 16},
        }
    },
    "seed_oss": {"attention_bias": True, "attention_out_bias": False, "residual_dropout": 0.3},
    "qwen2": {"use_sliding_window": True, **WINDOWS},
    "gemma2": {
        "attn_logit_softcapping": 0.5,
        "final_logit_softcapping": 2.0,
        "attn_implementation": "eager",
        **WINDOWS,
    },
    "gemma3_text": {"final_logit_softcapping": 2.0, **WINDOWS},
    "phi3": {"partial_rotary_factor": 0.75, "sliding_window": 6},
    "granite": {
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.3,
        "attention_multiplier": 0.4,
        "logits_scaling": 5.0,
    },
    "smollm3": {"no_rope_layers": [1, 0], "tie_word_embeddings": True},
    "mixtral": {"sliding_window": 4},
    "qwen2_moe": {"use_sliding_window": True, "mlp_only_layers": [0], **WINDOWS},
    "qwen3_moe": {"norm_topk_prob": True, "attention_bias": True},
}


class EndsAt:
    """A stopping criterion: each row ends at its own length."""

    def __init__(self, *lengths):
        self._lengths, self.seen = lengths, []

    def __call__(self, input_ids, scores, **_):
        self.seen.append(input_ids.tolist())
        return input_ids.shape[1] >= input_ids.new_tensor(self._lengths)


def left_padded(texts, device):
    width = max(map(len, texts))
    ids = torch.tensor([[0] * (width - len(text)) + [*text] for text in texts], device=device)
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


@contextmanager
def tokens_in_forwards():
    """Of each forward over pages, without those that fill a graph's batch."""
    sizes = []

    def counted(method):
        return lambda *given: sizes.append(len(given[2])) or method(*given)

    with mock.patch.multiple(Runner, prefill=counted(Runner.prefill), step=counted(Runner.step)):
        yield sizes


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


def assert_same_scores(model, plain, options, tolerance=1e-3):
    """Without returning a cache, so that pages can serve the call."""
    seen = [], []
    for each, own in zip((model, plain), seen, strict=True):
        each.generate(**options, logits_processor=[lambda _, s, own=own: own.append(s) or s])
    torch.testing.assert_close(*seen, rtol=tolerance, atol=tolerance)
