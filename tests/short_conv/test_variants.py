"""The short convolution verifies, and each of its traps is found by the case that is meant to."""

import pytest
from mutation import assert_a_case_tells

SMALL = {"family": "short_conv", "channels": 20}
VARIANTS = {
    "ragged": SMALL,
    "long": SMALL | {"channels": 300, "taps": 8, "dtype": "fp16", "early_loads": True},
    "float32": SMALL | {"channels": 1, "taps": 2, "dtype": "fp32"},
}
# Each has its case, and the edit.
MUTANTS = {
    "C for v": ("normal", "pointers + 2 * CHANNELS", "pointers + CHANNELS"),
    "an empty row is real": ("stray slots and lengths", " & (length > 0)", ""),
    "a ring is read before its start": (
        "prefill: first tokens over NaN",
        " & (seen >= -span.past)",
        "",
    ),
}


@pytest.mark.slow
@pytest.mark.kernels
@pytest.mark.parametrize("entry", VARIANTS.values(), ids=VARIANTS)
def test_verifies(entry, write_kernel, assert_verifies):
    assert_verifies(write_kernel(**entry))


@pytest.mark.kernels
@pytest.mark.parametrize("mutant", MUTANTS.values(), ids=MUTANTS)
def test_a_mutant_is_caught(mutant, write_kernel, device):
    assert_a_case_tells(write_kernel(**SMALL), device, *mutant)
