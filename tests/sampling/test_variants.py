"""Every branch of the sampling templates is well formatted, and verifies."""

from itertools import product

import pytest
from support import assert_passes_ruff


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("vocab_size", "dtype"),
    [
        (1001, "fp16"),
        pytest.param(1, "fp32", marks=pytest.mark.slow),
        pytest.param(262_208, "bf16", marks=pytest.mark.slow),
    ],
)
def test_verifies(vocab_size, dtype, write_kernel, assert_verifies):
    assert_verifies(write_kernel("sampling", vocab_size=vocab_size, dtype=dtype, drafts=True))


def test_every_combination_of_switches_passes_ruff(write_kernel, tmp_path):
    combinations = product((1, 2**20), ([], ["h100"]), ("fp32", "bf16"), (False, True))
    for number, (size, gpus, dtype, drafts) in enumerate(combinations):
        keys = {"vocab_size": size, "targets": gpus, "dtype": dtype, "drafts": drafts}
        write_kernel("sampling", name=f"k{number}", **keys)
    assert_passes_ruff(tmp_path)
