"""Mamba-2 verifies, and each of its traps is found by the case that is meant to."""

import pytest
from mutation import assert_a_case_tells
from support import assert_refused

SMALL = {"family": "mamba2", "heads": 4, "head_dim": 16, "state_size": 16, "groups": 2}
VARIANTS = {
    "Nemotron": SMALL | {"early_loads": True},
    "Granite": SMALL | {"heads": 3, "groups": 1, "state_size": 64, "taps": 3, "dtype": "fp16"},
    "float32": SMALL | {"head_dim": 64, "norm_groups": 1, "conv_bias": False, "dtype": "fp32"},
    "the largest state": SMALL | {"heads": 2, "head_dim": 64, "state_size": 256},
}
# Each has its case, and the edit.
MUTANTS = {
    "one group's B and C for all": ("normal", "head // GROUP * STATE_SIZE", "head * 0"),
    "a first token reads the state": (
        "a first token over NaN",
        "cell, past > 0,",
        "cell, is_real,",
    ),
    "a softplus that overflows": (
        "a large time step",
        "_softplus(dt.to(tl.float32) + bias)",
        "tl.log(1 + tl.exp(dt + bias))",
    ),
    "no decay between chunks": ("prefill: normal", "state * tl.exp2(total)", "state"),
    "no least time step": ("prefill: limits on the time step", "dt < limits[0]", "dt < 0"),
}


@pytest.mark.slow
@pytest.mark.kernels
@pytest.mark.parametrize("entry", VARIANTS.values(), ids=VARIANTS)
def test_verifies(entry, write_kernel, assert_verifies):
    assert_verifies(write_kernel(**entry))


@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
def test_the_largest_sizes_render(dtype, write_kernel):
    largest = SMALL | {"head_dim": 128, "state_size": 256, "dtype": dtype}
    assert write_kernel(**largest).path.exists()


@pytest.mark.kernels
@pytest.mark.parametrize("mutant", MUTANTS.values(), ids=MUTANTS)
def test_a_mutant_is_caught(mutant, write_kernel, device):
    assert_a_case_tells(write_kernel(**SMALL), device, *mutant)


@pytest.mark.parametrize(
    ("options", "word"),
    [("--heads 4 --groups 3", "groups"), ("--heads 4 --norm-groups 3", "norm_groups")],
)
def test_sizes_that_do_not_fit_are_refused(options, word, kgen):
    assert_refused(kgen("render", "mamba2", *options.split()), word)
