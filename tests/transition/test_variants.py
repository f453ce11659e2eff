"""Each branch of the transition's templates is right and well formatted."""

from itertools import product

import pytest
from support import assert_keeps_its_contract, assert_passes_ruff

from kgen.kit.errors import KgenError

TRANSITION = {"family": "transition"}
VARIANTS = {
    "SwiGLU under autocast": TRANSITION | {"dim": 32, "dtype": "fp32", "compute_dtype": "bf16"},
    "SwiGLU, unsplit": TRANSITION | {"dim": 16, "dtype": "fp32", "split_products": False},
    "ReLU, ragged": TRANSITION
    | {"dim": 40, "hidden_dim": 70, "dtype": "fp16", "activation": "relu", "bias": True},
}


@pytest.mark.kernels
@pytest.mark.parametrize("entry", VARIANTS.values(), ids=VARIANTS)
def test_passes_the_verifiers_cases(entry, write_kernel, device):
    assert_keeps_its_contract(write_kernel(**entry), device)


@pytest.mark.kernels
def test_the_usual_size_fits_every_gpu(write_kernel, assert_verifies):
    assert_verifies(write_kernel(**TRANSITION), only="normal")


@pytest.mark.slow
@pytest.mark.parametrize("dtypes", [("bf16", "bf16"), ("fp32", "bf16"), ("fp32", "fp32")], ids=str)
@pytest.mark.parametrize("dim", [128, 256])
def test_the_models_sizes_verify(dtypes, dim, write_kernel, assert_verifies):
    assert_verifies(write_kernel(**TRANSITION, dim=dim, dtype=dtypes[0], compute_dtype=dtypes[1]))


def test_every_combination_of_switches_passes_ruff(write_kernel, tmp_path):
    types = [("bf16", "bf16"), ("fp32", "fp16"), ("fp32", "fp32")]
    gpus = [["h100"], [], ["a100", "b200", "rtx5090", "mi300x"]]
    forms = [
        TRANSITION,
        TRANSITION | {"dim": 2, "hidden_dim": 1, "activation": "relu"},
        TRANSITION | {"dim": 250, "hidden_dim": 8192},
    ]
    for number, (form, dtypes, bias, names) in enumerate(product(forms, types, (0, 1), gpus)):
        entry = form | dict(zip(("dtype", "compute_dtype"), dtypes, strict=True))
        write_kernel(**entry, bias=bias, targets=names, name=f"k{number}")
    assert_passes_ruff(tmp_path)


@pytest.mark.parametrize(
    ("entry", "reason"),
    [
        (TRANSITION | {"dim": 384}, "dim: needs a whole number from 2 to 256"),
        (TRANSITION | {"tile": {"tanh": True}, "dtype": "fp32"}, "16-bit compute_dtype"),
        (TRANSITION | {"tile": {"num_stages": 6}}, "shared memory"),
    ],
)
def test_what_cannot_run_is_refused(entry, reason, write_kernel):
    with pytest.raises(KgenError, match=reason):
        write_kernel(**entry)
