"""Files of other parameters are well formatted, and verify."""

from itertools import product

import pytest
from mutation import interpreted_failures
from support import assert_passes_ruff

SMALL = {"family": "circuit", "hidden_size": 37, "head_dim": 8, "targets": []}
ONE_TILE = {"block_batch": 2, "head_batch": 1, "block_units": 64, "block_slots": 256, "group": 2}


@pytest.mark.kernels
def test_the_smallest_file_verifies(write_kernel, interpreter_worker, assert_verifies):
    smallest = SMALL | {"hidden_size": 8, "head_dim": 16, "lags": 1, "half_decay": 0.1}
    kernel = write_kernel(**smallest, tile=ONE_TILE)
    assert list(interpreted_failures(kernel, interpreter_worker)) == []
    # The showcase file is compiled for every architecture, so one will do here.
    assert_verifies(write_kernel(**smallest | {"targets": ["h100"]}), only="NaN and infinity")


def test_every_size_passes_ruff(write_kernel, tmp_path):
    gpus = [["h100"], [], ["a100", "b200", "mi300x"]]
    for number, (size, head_dim, lags, targets) in enumerate(
        product((8, 2918, 2**20), (8, 256), (1, 16), gpus)
    ):
        entry = {"hidden_size": size, "head_dim": head_dim, "lags": lags, "targets": targets}
        write_kernel("circuit", **entry, half_decay=0.123456789012345, name=f"k{number}")
    assert_passes_ruff(tmp_path)
