"""Whatever is drafted, the output is that of plain `generate`."""

import copy
from unittest import mock

import pytest
import torch
from drafting import HYBRID, always_draft, script_lookup
from generating import (
    EVERYTHING,
    VARIANTS,
    EndsAt,
    assert_same_output,
    cache_of,
    left_padded,
    with_cache,
)

import kgen
from kgen.patcher.engine.speculation import model as pages
from kgen.patcher.engine.speculation.drafter import Lookup
from kgen.patcher.hf.generation.binding import Rebinder

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.usefixtures("small_pages")

GREEDY = {"do_sample": False, "eos_token_id": 5000, "max_new_tokens": 6}
LOOKUP = {"prompt_lookup_num_tokens": 3}
MODELS = {
    "dense": ("llama", {}),
    "windowed": ("mistral", VARIANTS["mistral"]),
    "hybrid": ("qwen3_5_text", HYBRID),
    "mixture": ("qwen3_moe", {}),
}
# Where drafts are wrong, and the checks by the tokens that they gain after a prompt of 14.
DRAFTS = {
    "right": (lambda at: at < 0, 6, {4: 1, 2: 1}),
    "wrong": (lambda at: at >= 0, 3, {1: 3}),
    "mixed": (lambda at: (at == 15) | (at == 18), 6, {2: 1, 3: 1, 1: 1}),
}


def scripted(monkeypatch, plain, options, is_wrong):
    expected = plain.generate(**options)
    sequences = getattr(expected, "sequences", expected)
    script_lookup(monkeypatch, sequences, (options["attention_mask"] == 0).sum(1), is_wrong)
    always_draft(monkeypatch, 3)
    return expected


@pytest.mark.parametrize("drafts", DRAFTS)
@pytest.mark.parametrize("kind", MODELS)
def test_greedy_tokens_and_logits(kind, drafts, pair, device, monkeypatch):
    (model_type, keys), (is_wrong, count, checks) = MODELS[kind], DRAFTS[drafts]
    model, patch, plain = pair(model_type, **keys)
    options = left_padded([range(1, 15)], device) | GREEDY | EVERYTHING | {"max_new_tokens": count}
    expected = scripted(monkeypatch, plain, options, is_wrong)
    got = model.generate(**options, **LOOKUP)
    assert torch.equal(got.sequences, expected.sequences)
    torch.testing.assert_close(got.logits, expected.logits, rtol=1e-3, atol=1e-3)
    assert patch.checks == checks and not patch.fallbacks
    # The cache holds no rejected draft, so torch goes on from it as from its own.
    ends = (got.sequences[:, -1:], expected.sequences[:, -1:])
    ours, theirs = (
        plain(e, **with_cache(cache_of(o))).logits
        for e, o in zip(ends, (got, expected), strict=True)
    )
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", ["glm4_moe_lite", "nemotron_h", "gemma4_text small", "lfm2"])
def test_the_other_mixers(name, current_model, device, monkeypatch):
    model = current_model(name)
    options = left_padded([range(1, 15)], device) | GREEDY | {"max_new_tokens": 4}
    expected = scripted(monkeypatch, model, options, DRAFTS["mixed"][0])
    patch = kgen.patch(model, strict=True)
    assert torch.equal(model.generate(**options, **LOOKUP), expected)
    assert patch.checks == {2: 2}


def test_rows_go_on_from_their_own_positions_and_end_at_their_own_eos(pair, device, monkeypatch):
    monkeypatch.setattr(pages, "_FIRST_ROOM", 0)  # so the pages have to grow
    monkeypatch.setattr("kgen.patcher.engine.paged.scheduler.CHUNK", 10)
    model, patch, plain = pair("qwen3_5_text", **HYBRID)
    options = left_padded([range(1, 15), [9], range(30, 36)], device) | GREEDY
    options["eos_token_id"] = int(plain.generate(**options)[2, 15])
    expected = scripted(monkeypatch, plain, options, DRAFTS["mixed"][0])
    assert torch.equal(model.generate(**options, **LOOKUP), expected)
    assert expected[2, -1] != expected[2, 14] and len(patch.checks) > 1 and not patch.fallbacks
    assert "tokens accepted for each of" in str(patch)


def test_each_position_of_a_check_sees_the_drafts_before_it(pair, device, monkeypatch):
    model, patch, plain = pair()
    options = left_padded([range(1, 15), range(5, 9)], device) | GREEDY | {"max_new_tokens": 4}
    unpenalized = plain.generate(**options)
    options["repetition_penalty"] = 0.05  # which favours the tokens so far, and the padding
    expected = scripted(monkeypatch, plain, options, DRAFTS["right"][0])
    assert torch.equal(model.generate(**options, **LOOKUP), expected)
    assert patch.checks == {4: 2} and not torch.equal(expected, unpenalized)


def test_a_minimum_length_ends_within_a_check(pair, device, monkeypatch):
    model, _, plain = pair()
    options = left_padded([range(1, 15)], device) | GREEDY | {"max_new_tokens": 4}
    options |= {"eos_token_id": plain.generate(**options)[0, 14:].tolist(), "min_new_tokens": 2}
    expected = scripted(monkeypatch, plain, options, DRAFTS["right"][0])
    assert torch.equal(model.generate(**options, **LOOKUP), expected)


def test_nothing_after_the_end_is_returned_streamed_or_cached(pair, device, monkeypatch):
    class Streamer(list):
        put, end = list.append, lambda self: None

    model, _, plain = pair("mistral", **VARIANTS["mistral"])
    options = left_padded([range(1, 15)], device) | GREEDY | EVERYTHING | {"output_scores": True}
    scripted(monkeypatch, plain, options, DRAFTS["right"][0])
    expected = plain.generate(**options, stopping_criteria=[theirs := EndsAt(16)])
    options |= {"stopping_criteria": [ours := EndsAt(16)], "streamer": (streamer := Streamer())}
    assert_same_output(model.generate(**options, **LOOKUP), expected)
    assert ours.seen == theirs.seen
    assert torch.cat(streamer[1:]).tolist() == expected.sequences[0, 14:].tolist()


def test_a_callback_that_changes_the_model_ends_the_drafts(pair, device, monkeypatch):
    def changing(model):
        def criterion(ids, scores):
            if ids.shape[1] == 16:
                model.model.norm.register_forward_hook(lambda module, given, y: -y)
            return ids[:, 0] < 0

        return {"stopping_criteria": [criterion]}

    model, patch, plain = pair()
    options = left_padded([range(1, 15)], device) | GREEDY | {"max_new_tokens": 4}
    unchanged = scripted(monkeypatch, plain, options, DRAFTS["mixed"][0])
    expected = plain.generate(**options, **changing(plain))
    assert torch.equal(model.generate(**options, **changing(model), **LOOKUP), expected)
    assert patch.checks == {2: 1} and not torch.equal(expected, unchanged)


def test_a_call_inspects_the_model_again_only_after_a_streamer(pair, device, monkeypatch):
    model, patch, plain = pair(num_hidden_layers=1)
    always_draft(monkeypatch, 1, 0)
    options = left_padded([range(1, 5)], device) | GREEDY | {"max_new_tokens": 2}
    with mock.patch.object(Rebinder, "inspect", autospec=True, side_effect=Rebinder.inspect) as spy:
        assert torch.equal(model.generate(**options, **LOOKUP), plain.generate(**options))
    assert spy.call_count == 1 and patch.checks

    def add_hook(tokens):
        model.model.layers[0].mlp.register_forward_hook(lambda *_: None)

    patch.checks.clear()
    model.generate(**options, **LOOKUP, streamer=mock.Mock(put=add_hook))
    assert patch.fallbacks and not patch.checks


def test_a_cache_that_is_passed_in_gets_steps_without_drafts(pair, device):
    model, patch, plain = pair()
    options = left_padded([range(1, 5)], device) | GREEDY | {"max_new_tokens": 2}
    cache = transformers.DynamicCache(config=model.config)
    got = model.generate(**options, **LOOKUP, **with_cache(cache))
    assert torch.equal(got, plain.generate(**options)) and cache.get_seq_length() == 5
    assert ["had no drafts" in reason for reason in patch.fallbacks] == [True]


def test_a_copy_of_the_model_drafts_too_and_a_config_may_ask_for_it(pair, device, monkeypatch):
    model, patch, plain = pair()
    options = left_padded([range(1, 15)], device)
    expected = scripted(
        monkeypatch, plain, options | GREEDY | {"max_new_tokens": 2}, DRAFTS["right"][0]
    )
    config = transformers.GenerationConfig(**GREEDY | LOOKUP | {"max_new_tokens": 2})
    assert torch.equal(copy.deepcopy(model).generate(**options, generation_config=config), expected)
    assert patch.checks == {2: 1} and config.prompt_lookup_num_tokens == 3


@pytest.mark.parametrize("longest", [1, 2, 4])
def test_prompt_lookup_drafts_what_transformers_does(longest):
    from transformers.generation.candidate_generator import PromptLookupCandidateGenerator

    theirs = PromptLookupCandidateGenerator(None, 5, longest, 1000)
    tokens = torch.randint(6, (40, 64), generator=torch.Generator().manual_seed(0))
    lengths, compared = torch.arange(2, 42), 0
    ours = Lookup(5, longest).draft(None, tokens, lengths, 5, None)
    for row, length, drafts in zip(tokens, lengths, ours.T, strict=True):
        expected = theirs.get_candidates(row[None, :length])[0][0, length:]
        assert torch.equal(drafts[: len(expected)], expected)
        compared += len(expected)
    assert compared > 100


@pytest.mark.gpu
@pytest.mark.parametrize("kind", MODELS)
def test_graphs_serve_later_calls_and_pages_that_grow(kind, pair, kept_sessions, monkeypatch):
    monkeypatch.setattr(pages, "_FIRST_ROOM", 0)
    model, patch, plain = pair(MODELS[kind][0], **MODELS[kind][1])
    twin = copy.deepcopy(plain)
    twin.lm_head.weight.data += torch.randn_like(twin.lm_head.weight) * 0.03
    always_draft(monkeypatch, 3, 3, 0, 0, 1)
    for way in (
        LOOKUP,
        {"assistant_model": twin},
        {"assistant_model": twin, "repetition_penalty": 1.2},
    ):
        for length, count in ((15, 30), (9, 80), (30, 20)):
            options = (
                left_padded([range(1, length), [7]], "cuda") | GREEDY | {"max_new_tokens": count}
            )
            expected = plain.generate(
                **options, repetition_penalty=way.get("repetition_penalty", 1.0)
            )
            assert torch.equal(model.generate(**options, **way), expected)
    assert patch.checks.keys() == {1, 2, 3, 4} and not patch.fallbacks
