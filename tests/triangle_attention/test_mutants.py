"""The verifier must catch the faults that such kernels are known to have."""

import pytest
from mutation import Mutant, assert_caught, assert_passes_on_every_seed

ATTENTION = {"family": "triangle_attention", "dim": 32, "heads": 1, "head_dim": 16, "targets": []}

MUTANTS = {
    "the first batch entry's bias": Mutant(
        ATTENTION, {"_bias_row(batch, head, 0, n, n)": "_bias_row(0, head, 0, n, n)"}, "leading"
    ),
    "a transposed bias": Mutant(ATTENTION, {"head, i, n, n) + j": "head, j, n, n) + i"}, "error"),
    "a transposed mask": Mutant(ATTENTION, {"n, n, (n, 1))": "n, n, (1, n))"}, "error"),
    "a mask that leaves the logits": Mutant(ATTENTION, {"(-1e30)": "(-1e4)"}, "error"),
    "keys in the padding": Mutant(ATTENTION, {"MASKED, -math.inf)": "MASKED, MASKED)"}, "error"),
    "unwritten padding": Mutant(ATTENTION, {"bias[..., keys:].zero_()": "pass"}, "is nan"),
    "no check for overflow": Mutant(ATTENTION, {" < math.inf)": " != 0)"}, "overflow"),
    "no check of the weighted sums": Mutant(ATTENTION, {" + tl.abs(acc)": ""}, "weighted sums"),
    "no check for underflow": Mutant(ATTENTION, {"total > LEAST_TOTAL": "total > 0"}, "vanish"),
    "no scale": Mutant(ATTENTION, {"q * (SCALE * LOG2E)": "q * LOG2E"}, "error"),
    "chunks with part of the bias": Mutant(ATTENTION, {"windows[1:]": "windows[2:]"}, "low_memory"),
}


@pytest.mark.parametrize("mutant", MUTANTS.values(), ids=MUTANTS)
def test_a_mutant_is_caught(mutant, write_kernel, interpreter_worker):
    assert_caught(mutant, write_kernel, interpreter_worker)


@pytest.mark.slow
def test_the_intact_file_passes(write_kernel, interpreter_worker):
    assert_passes_on_every_seed(write_kernel(**ATTENTION), interpreter_worker)
