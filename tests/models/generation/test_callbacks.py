"""Processors, criteria and streamers see, and may change, what they do in transformers."""

import pytest
import torch
from generating import (
    EVERYTHING,
    GREEDY,
    WINDOWS,
    assert_same_output,
    step_count,
    transformers,
    with_cache,
)

pytestmark = pytest.mark.usefixtures("kept_sessions")
ROLES = ("logits_processor", "stopping_criteria", "streamer")


def callback(role, action):
    """Keywords of `generate` that have `action` called once for each token."""

    def process(input_ids, scores):
        action()
        return scores

    def judge(input_ids, scores, **_):
        action()
        return input_ids.new_zeros(len(input_ids), dtype=torch.bool)

    class Streamer(transformers.generation.BaseStreamer):
        has_prompt = False

        def put(self, value):
            if self.has_prompt:
                action()
            self.has_prompt = True

        def end(self):
            pass

    return {role: dict(zip(ROLES, ([process], [judge], Streamer()), strict=True))[role]}


@pytest.fixture
def options(device):
    return {"input_ids": torch.tensor([[7, 11, 3, 8]], device=device), **GREEDY, **EVERYTHING}


@pytest.mark.parametrize("role", ROLES)
def test_they_read_and_edit_a_cache_that_was_passed_in(role, pair, options):
    model, patch, plain = pair("gemma3_text", **WINDOWS)

    def generate(each):
        cache, seen = transformers.DynamicCache(config=each.config), []

        def edit():
            seen.append([layer.values.clone() for layer in cache.layers])
            cache.layers[0].values.mul_(0.5)
            cache.layers[1].keys = cache.layers[1].keys.flip(2)

        return each.generate(**options, **with_cache(cache), **callback(role, edit)), seen

    (got, ours), (expected, theirs) = generate(model), generate(plain)
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-3)
    assert_same_output(got, expected)
    assert step_count(patch) == 3 and not patch.fallbacks


def scale_in_place(model):
    model.model.layers[0].mlp.down_proj.weight.data.mul_(-2)


def replace_weight(model):
    model.lm_head.weight.data = model.lm_head.weight.data.flip(0)


def steer(model):
    model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: -output)


def stretch_rope(model):
    model.model.rotary_emb.inv_freq.mul_(3)


@pytest.mark.parametrize(
    ("role", "change"),
    [
        ("streamer", scale_in_place),
        ("stopping_criteria", replace_weight),
        ("logits_processor", steer),
        ("logits_processor", stretch_rope),
    ],
)
def test_a_change_to_the_model_holds_from_the_next_token(role, change, pair, options):
    model, patch, plain = pair(num_hidden_layers=1)

    def generate(each):
        actions = iter([None, None, change, None])
        return each.generate(**options, **callback(role, lambda: (next(actions) or id)(each)))

    assert_same_output(generate(model), generate(plain))
    assert bool(patch.fallbacks) == (change is steer)


def test_the_model_reads_the_token_that_a_criterion_wrote(pair, options):
    def rewrite(input_ids, scores, **_):
        input_ids[:, -1] = input_ids.shape[1]
        return input_ids[:, -1] < 0

    model, patch, plain = pair(num_hidden_layers=1)
    options |= {"stopping_criteria": [rewrite]}
    assert_same_output(got := model.generate(**options), plain.generate(**options))
    assert got.sequences[0, 4:].tolist() == [5, 6, 7, 8] and not patch.fallbacks


@pytest.mark.parametrize("do_sample", [False, True])
@pytest.mark.parametrize(
    "process",
    [lambda ids, scores: scores[:, :40], lambda ids, scores: scores.double() * 1e-3 + 1e6],
    ids=["fewer columns", "float64"],
)
def test_a_processor_may_give_other_scores_than_it_got(process, do_sample, pair, options):
    model, patch, plain = pair(num_hidden_layers=1)
    options |= {"logits_processor": [process], "do_sample": do_sample, "max_new_tokens": 2}
    options |= {"top_k": 3, "temperature": 1e-3} if do_sample else {}
    results = []
    for each in (model, plain):
        torch.manual_seed(1)
        results.append(each.generate(**options))
    assert_same_output(*results)
    assert not patch.fallbacks


def test_a_callback_may_retune_a_filter(pair, options):
    model, _, plain = pair(num_hidden_layers=1)

    def generate(each):
        warper = transformers.TemperatureLogitsWarper(50.0)
        cool = callback("stopping_criteria", lambda: setattr(warper, "temperature", 1e-3))
        torch.manual_seed(1)
        sampled = options | {"do_sample": True, "top_k": 0, "logits_processor": [warper]}
        return each.generate(**sampled, **cool)

    assert_same_output(generate(model), generate(plain))


class Digits:
    def decode(self, tokens, **_):
        return " ".join(map(str, tokens))


@pytest.mark.parametrize("role", [*ROLES, "stock"])
def test_only_a_custom_streamer_keeps_a_step_from_running_ahead(role, pair, options):
    model, patch, plain = pair(num_hidden_layers=1)
    options["eos_token_id"] = int(plain.generate(**options).sequences[0, 5])
    if role == "stock":
        options["streamer"] = transformers.TextIteratorStreamer(Digits())
    else:
        options |= callback(role, lambda: None)
    needed = model.generate(**options).sequences.shape[1] - 5
    assert step_count(patch, layers=1) == needed + (role != "streamer")
