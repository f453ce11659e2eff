"""The verifier must catch the faults that TriMul kernels are known to have."""

import pytest
from mutation import Mutant, assert_caught

FORM = {"family": "trimul", "dim": 32, "hidden_dim": 16, "targets": []}

MUTANTS = {
    "a skipped mask": Mutant(FORM, {"if mask_ptr is None:": "if True:"}, "error"),
    "the other direction": Mutant(FORM, {"* n + i) * n + j": "* n + j) * n + i"}, "error"),
    "unwritten padding": Mutant(FORM, {"< _round_up(window[1])": "< window[1]"}, "is nan"),
    "sums that overflow": Mutant(
        FORM, {"tl.sqrt(tl.maximum(squares, 1e-30)) / LARGEST": "squares * 0 + 1"}, "sums past"
    ),
    "scaled sums beside an unscaled eps": Mutant(FORM, {"channel)) * n": "channel))"}, "error"),
}


@pytest.mark.parametrize("mutant", MUTANTS.values(), ids=MUTANTS)
def test_is_caught(mutant, write_kernel, interpreter_worker):
    assert_caught(mutant, write_kernel, interpreter_worker)
