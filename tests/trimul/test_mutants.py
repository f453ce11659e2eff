"""The verifier must catch the faults that TriMul kernels are known to have."""

import pytest
from mutation import Mutant, assert_caught, assert_passes_on_every_seed

FORM = {"family": "trimul", "dim": 32, "hidden_dim": 16, "targets": []}
HALF = FORM | {"dtype": "fp16"}
STORE = 'tl.store(target, y, inside, eviction_policy="evict_first")'

MUTANTS = {
    "a skipped mask": Mutant(FORM, {"if mask_ptr is None:": "if True:"}, "error"),
    "the other direction": Mutant(FORM, {"* n + i) * n + j": "* n + j) * n + i"}, "error"),
    "unwritten padding": Mutant(FORM, {"< _round_up(window[1])": "< window[1]"}, "is nan"),
    "sums that overflow": Mutant(
        FORM, {"tl.sqrt(tl.maximum(squares, 1e-30)) / LARGEST": "squares * 0 + 1"}, "sums past"
    ),
    "small projections that are not scaled up": Mutant(FORM, {"1e-30": "1.0"}, "unequal"),
    "scaled sums beside an unscaled eps": Mutant(FORM, {"channel)) * n": "channel))"}, "error"),
    "a dropped load mask": Mutant(
        FORM, {"(source, inside, other=0.0)": "(source)"}, "out-of-bounds"
    ),
    "an unwritten last column": Mutant(FORM, {"= j < n\n": "= j < n - 1\n"}, "is nan"),
    "a write past the end": Mutant(FORM, {STORE: "tl.store(target, y)"}, "out-of-bounds store"),
    "a missing eps": Mutant(FORM, {" + EPS)": ")"}, "is nan"),
    "an ignored stride": Mutant(FORM, {"* strides[2]": "* DIM"}, "strided x"),
    "0.5% too large in float16": Mutant(HALF, {STORE: "y *= 1.005; " + STORE}, "error"),
    "a modified input": Mutant(
        FORM, {STORE: STORE + "\n        tl.store(x_ptr, 0.0)"}, "modified input"
    ),
}


@pytest.mark.parametrize("mutant", MUTANTS.values(), ids=MUTANTS)
def test_a_mutant_is_caught(mutant, write_kernel, interpreter_worker):
    assert_caught(mutant, write_kernel, interpreter_worker)


@pytest.mark.slow
def test_the_intact_file_passes(write_kernel, interpreter_worker):
    assert_passes_on_every_seed(write_kernel(**HALF), interpreter_worker)
