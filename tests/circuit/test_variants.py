"""Files of other parameters are well formatted and verify, and broken ones do not."""

from itertools import product

import pytest
from mutation import Mutant, assert_caught, interpreted_failures
from support import assert_passes_ruff

SMALL = {"family": "circuit", "hidden_size": 37, "head_dim": 8, "targets": []}
ONE_TILE = {"block_batch": 2, "head_batch": 1, "block_units": 64, "block_slots": 256, "group": 2}

MUTANTS = {
    "the last index wins a tie": {"0, x, 0.0)": "0, x + tl.arange(0, 8)[:, None, None] / 64, 0.0)"},
    "a decay that never clears": {"HALF_DECAY, 0.5, 0.0)": "HALF_DECAY, 0.5, 0.5)"},
    "a decay past nrows": {" & (row < nrows) & ": " & "},
    "a decay of the written row": {"nrows) & (row != written_row)": "nrows)"},
    "a read that misses the write": {"tl.where(reads_written, v, 0.0)": "0.0"},
    "a halted row's history moves": {"    mask &= _is_active(task)\n": ""},
    "a halted row's state is written": {"active & has_key": "has_key"},
    "a norm that rounds twice": {"tl.div_rn(o, norm)": "o * (1 / norm)"},
}


def test_the_smallest_file_verifies(write_kernel, interpreter_worker, assert_verifies):
    smallest = SMALL | {"hidden_size": 8, "head_dim": 16, "lags": 1, "half_decay": 0.1}
    kernel = write_kernel(**smallest, tile=ONE_TILE)
    assert list(interpreted_failures(kernel, interpreter_worker)) == []
    # The showcase file is compiled for every architecture, so one will do here.
    assert_verifies(write_kernel(**smallest | {"targets": ["h100"]}), only="NaN and infinity")


@pytest.mark.parametrize("edits", MUTANTS.values(), ids=MUTANTS)
def test_a_broken_file_fails(edits, write_kernel, interpreter_worker):
    mutant = Mutant(SMALL | {"tile": ONE_TILE}, edits, "elements differ")
    assert_caught(mutant, write_kernel, interpreter_worker)


def test_every_size_passes_ruff(write_kernel, tmp_path):
    gpus = [["h100"], [], ["a100", "b200", "mi300x"]]
    for number, (size, head_dim, lags, targets) in enumerate(
        product((8, 2918, 2**20), (8, 256), (1, 16), gpus)
    ):
        entry = {"hidden_size": size, "head_dim": head_dim, "lags": lags, "targets": targets}
        write_kernel("circuit", **entry, half_decay=0.123456789012345, name=f"k{number}")
    assert_passes_ruff(tmp_path)
