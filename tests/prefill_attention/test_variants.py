"""The prefill's attention verifies, and its traps are found."""

import pytest
from mutation import Mutant, assert_a_case_tells, assert_caught
from support import assert_keeps_its_contract, assert_passes_cases, assert_refused

SMALL = {"family": "prefill_attention", "heads": 3, "kv_heads": 1, "head_dim": 24, "page_size": 32}
MUTANTS = {
    "a token sees the next": Mutant(SMALL, {"(age >= 0)": "(age >= -1)"}, "error"),
    "a window one too long": Mutant(SMALL, {"(age < window)": "(age <= window)"}, "window"),
    "the past is forgotten": Mutant(SMALL, {"past = length - count": "past = 0 * count"}, "error"),
    "slots past a length are read": Mutant(
        SMALL, {"exists &= first + token[:, None] < length": "pass"}, "NaN past"
    ),
}


@pytest.mark.kernels
def test_keeps_its_contract(write_kernel, device):
    assert_keeps_its_contract(write_kernel(**SMALL), device)


@pytest.mark.slow
@pytest.mark.parametrize(
    "entry",
    [
        {"heads": 14, "kv_heads": 2, "head_dim": 96, "dtype": "fp16"},
        {"heads": 4, "head_dim": 256, "page_size": 16},
        {"heads": 4, "kv_heads": 2, "head_dim": 32, "dtype": "fp32"},
    ],
)
def test_verifies(entry, write_kernel, assert_verifies):
    assert_verifies(write_kernel("prefill_attention", **entry))


@pytest.mark.parametrize("name", MUTANTS)
def test_a_mutant_is_caught(name, write_kernel, interpreter_worker):
    assert_caught(MUTANTS[name], write_kernel, interpreter_worker)


def test_heads_that_do_not_divide_are_refused(kgen):
    options = ("--heads", 3, "--kv-heads", 2, "--head-dim", 16)
    assert_refused(kgen("render", "prefill_attention", *options), "kv_heads")


# What gpt-oss and Gemma 4 need, each with the cases that reach what it has of its own.
OPTIONS = {
    "sinks": (SMALL | {"sinks": True}, "a window of 30"),
    "values in pieces": (SMALL | {"heads": 1, "head_dim": 512}, "one row"),
}


@pytest.mark.kernels
@pytest.mark.parametrize("name", OPTIONS)
def test_an_option_passes_its_cases(name, write_kernel, device):
    entry, *cases = OPTIONS[name]
    assert_passes_cases(write_kernel(**entry), device, *cases)


@pytest.mark.slow
@pytest.mark.kernels
@pytest.mark.parametrize("name", OPTIONS)
def test_an_option_verifies(name, write_kernel, assert_verifies):
    assert_verifies(write_kernel(**OPTIONS[name][0]))


def test_a_forgotten_sink_is_caught(write_kernel, device):
    old, new = "tl.exp2(sink - running_max), acc", "tl.zeros_like(sink), acc"
    assert_a_case_tells(write_kernel(**SMALL, sinks=True), device, "one row", old, new)
