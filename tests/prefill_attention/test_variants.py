"""The prefill's attention verifies, and its traps are found."""

import pytest
from mutation import Mutant, assert_caught
from support import assert_keeps_its_contract, assert_refused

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
