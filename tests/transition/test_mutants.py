"""The verifier must catch the faults that such kernels are known to have."""

import pytest
from mutation import Mutant, assert_caught, assert_passes_on_every_seed

TRANSITION = {"family": "transition", "dim": 32, "hidden_dim": 64, "targets": []}

MUTANTS = {
    "gate and up swapped": Mutant(TRANSITION, {"up, gate = proj": "gate, up = proj"}, "error"),
    "a masked residual": Mutant(
        TRANSITION,
        {"* x_stride + column, inside)": "* x_stride + column, inside) * (y != 0)"},
        "add = True",
    ),
    "a ReLU that hides NaN": Mutant(
        TRANSITION | {"activation": "relu"},
        {"tl.maximum(up, 0.0, propagate_nan=tl.PropagateNan.ALL)": "tl.where(up > 0, up, 0.0)"},
        "NaN",
    ),
}


@pytest.mark.parametrize("mutant", MUTANTS.values(), ids=MUTANTS)
def test_a_mutant_is_caught(mutant, write_kernel, interpreter_worker):
    assert_caught(mutant, write_kernel, interpreter_worker)


@pytest.mark.slow
def test_the_intact_file_passes(write_kernel, interpreter_worker):
    assert_passes_on_every_seed(write_kernel(**TRANSITION), interpreter_worker)
