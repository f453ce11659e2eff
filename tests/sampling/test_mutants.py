"""The traps of sampling, each put into a file for the verifier to find."""

import pytest
from mutation import Mutant, assert_caught

SAMPLING = {"family": "sampling", "vocab_size": 300, "targets": []}
DIFFER = "differ"

MUTANTS = {
    "top-k drops its last": Mutant(SAMPLING, {"kept &= keys >=": "kept &= keys >"}, DIFFER),
    "top-p keeps every tie": Mutant(SAMPLING, {"(above < left)": "(above >= 0)"}, DIFFER),
    "top-p ignores top-k": Mutant(
        SAMPLING, {"[0], weights, 0.0)": "[0], weights, weights)"}, DIFFER
    ),
}


@pytest.mark.parametrize("mutant", MUTANTS.values(), ids=MUTANTS)
def test_a_mutant_is_caught(mutant, write_kernel, interpreter_worker):
    assert_caught(mutant, write_kernel, interpreter_worker)
