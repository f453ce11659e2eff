"""The router verifies, and each of its traps is found by the case that is meant to."""

import pytest
from mutation import assert_a_case_tells
from support import assert_keeps_its_contract, assert_refused

SMALL = {"family": "router", "hidden_size": 40, "experts": 12, "top_k": 3, "scoring": "sigmoid"}
SMALL |= {"choice_bias": True, "groups": 4, "top_groups": 2, "renormalize": True, "scale": 2.5}
SOFTMAX = {"family": "router", "hidden_size": 72, "experts": 5, "top_k": 2, "round_logits": True}
VARIANTS = {
    "DeepSeek": SMALL | {"rounding": "llama"},
    "gpt-oss": SOFTMAX | {"bias": True, "renormalize": True, "dtype": "fp16"},
    "Gemma": SOFTMAX | {"experts": 130, "input_scales": True, "expert_scales": True, "alpha": 0.1},
    "one of one": SOFTMAX | {"hidden_size": 1, "experts": 1, "top_k": 1, "dtype": "fp32"},
}
# Each has its case, and the edit.
MUTANTS = {
    "the bias weighs too": (
        "choose: normal",
        "    chosen = places",
        "    scores += bias\n    chosen = places",
    ),
    "the bias does not steer": ("choose: normal", "_ranks(scores + bias,", "_ranks(scores,"),
    "a group is its best expert": ("choose: normal", "_ranks(best + second", "_ranks(best"),
    "the last of equal experts wins": (
        "choose: equal logits",
        "tl.min(tl.where(is_best, expert, EXPERTS)",
        "tl.max(tl.where(is_best, expert, -1)",
    ),
    "the last of equal groups wins": (
        "choose: equal logits",
        "[None, :] < group[",
        "[None, :] > group[",
    ),
}


@pytest.mark.slow
@pytest.mark.kernels
@pytest.mark.parametrize("entry", VARIANTS.values(), ids=VARIANTS)
def test_verifies(entry, write_kernel, assert_verifies):
    assert_verifies(write_kernel(**entry))


def test_warmup_reaches_the_product_of_the_fewest_tokens(write_kernel, assert_verifies):
    kernel = write_kernel(**SOFTMAX, dtype="fp16", targets=["h100"])
    assert_verifies(kernel, only="nothing compiles after warmup")


@pytest.mark.kernels
@pytest.mark.parametrize("mutant", MUTANTS.values(), ids=MUTANTS)
def test_a_mutant_is_caught(mutant, write_kernel, device):
    assert_a_case_tells(write_kernel(**SMALL), device, *mutant)


@pytest.mark.kernels
@pytest.mark.parametrize("name", ["DeepSeek", "gpt-oss"])
def test_keeps_its_contract(name, write_kernel, device):
    assert_keeps_its_contract(write_kernel(**VARIANTS[name]), device)


@pytest.mark.parametrize(
    ("options", "word"),
    [
        ("--hidden-size 8 --experts 6 --top-k 2 --groups 4", "groups"),
        ("--hidden-size 8 --experts 6 --top-k 2 --groups 2 --top-groups 3", "top_groups"),
        ("--hidden-size 8 --experts 6 --top-k 3 --groups 3 --top-groups 1", "top_k"),
    ],
)
def test_sizes_that_do_not_fit_are_refused(options, word, kgen):
    assert_refused(kgen("render", "router", *options.split()), word)
