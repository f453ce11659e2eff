"""Every branch of the gemm template is well formatted, and passes the verifier."""

from itertools import product

import pytest
from support import assert_passes_cases, assert_passes_ruff, assert_refused

EPILOGUES = ("none", "gelu", "silu", "silu_mul", "add", "gelu_tanh_mul")

# Pins put into every bucket what a tuned file has in only a few.
ONE_TILE = {"block_k": 64, "num_warps": 4, "num_stages": 3, "early_launch": False}
VARIANTS = {
    "extra columns": {
        "n": 200,
        "k": 264,
        "bias": True,
        "epilogue": "add",
        "parts": 4,
        "tile": {"block_m": 64, "block_n": 96, "split_k": 2, **ONE_TILE},
    },
    "extra rows": {
        "n": 132,
        "k": 256,
        "bias": True,
        "epilogue": "silu_mul",
        "tile": {"block_m": 96, "block_n": 64, "split_k": 3, **ONE_TILE},
    },
    "GEMV, gated": {
        "n": 72,
        "k": 1100,
        "bias": True,
        "epilogue": "gelu_tanh_mul",
        "prologue": "rmsnorm",
        "weight_offset": 1,
        "early_loads": True,
    },
    "GEMV, rounded as llama": {
        "n": 33,
        "k": 100,
        "dtype": "bf16",
        "epilogue": "add",
        "alpha": 0.22,
        "prologue": "rmsnorm",
        "rounding": "llama",
        "early_loads": True,
    },
    "exact GeGLU": {"n": 32, "k": 64, "epilogue": "gelu_mul", "alpha": -2},
    "one element": {"n": 1, "k": 1, "dtype": "fp32", "epilogue": "silu", "coerce": True},
}


@pytest.mark.kernels
def test_ragged_sizes_verify(write_kernel, assert_verifies):
    assert_verifies(write_kernel("gemm", n=65, k=101, dtype="bf16", bias=True, epilogue="gelu"))


@pytest.mark.slow
def test_a_residual_fits_on_every_gpu_where_k_is_one_step(write_kernel, assert_verifies):
    assert_verifies(write_kernel("gemm", n=64, k=32, dtype="bf16", epilogue="add"))


@pytest.mark.slow
def test_a_decode_steps_product_verifies(write_kernel, assert_verifies):
    entry = {"n": 40, "k": 72, "dtype": "bf16", "prologue": "rmsnorm", "early_loads": True}
    assert_verifies(write_kernel("gemm", **entry))


@pytest.mark.kernels
@pytest.mark.parametrize("entry", VARIANTS.values(), ids=VARIANTS)
def test_variant_verifies(entry, write_kernel, assert_verifies, device):
    """Compiling every case for every GPU is slow, so without one this takes two cases."""
    kernel = write_kernel("gemm", **entry)
    for case in [None] if device == "cuda" else ["normal", "transposed"]:
        assert_verifies(kernel, only=case)


@pytest.mark.kernels
def test_narrow_parts_verify_in_split_tiles(write_kernel, assert_verifies):
    kernel = write_kernel("gemm", **VARIANTS["extra columns"] | {"bias": False})
    assert_verifies(kernel, only="1541 rows and 4 weights, two of 4 rows")


@pytest.mark.slow
def test_a_delta_nets_projections_verify(write_kernel, assert_verifies):
    entry = {"n": 168, "k": 64, "prologue": "rmsnorm", "early_loads": True, "parts": 4}
    assert_verifies(write_kernel("gemm", **entry))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
def test_batch_invariant_verifies(dtype, write_kernel, assert_verifies):
    assert_verifies(write_kernel("gemm", n=3000, k=1032, dtype=dtype, batch_invariant=True))


def test_every_combination_of_switches_passes_ruff(write_kernel, tmp_path):
    shapes = [(2, 1), (4096, 14336), (6144, 4096), (50258, 100), (1000, 1032), (2**20, 2**18)]
    options = [
        {},
        {"batch_invariant": True, "coerce": True},
        {"dtype": "fp32", "targets": []},
        {"prologue": "rmsnorm", "early_loads": True, "alpha": 0.5},
        {"prologue": "rmsnorm", "rounding": "llama", "weight_offset": 1, "coerce": True},
        {"early_loads": True, "targets": []},
        {"dtype": "bf16", "targets": ["a100", "b200", "mi300x"], "coerce": True},
        {"tile": {"tma": False, "pdl": False}},
        {"tile": {"block_m": 64, "block_n": 32, "persistent": False}, "batch_invariant": True},
    ]
    combinations = product(shapes, EPILOGUES, (False, True), options)
    for number, ((n, k), epilogue, bias, extra) in enumerate(combinations):
        write_kernel("gemm", n=n, k=k, epilogue=epilogue, bias=bias, name=f"k{number}", **extra)
    for number, ((n, k), extra) in enumerate(product(shapes, options)):
        entry = {"n": n, "k": k, "epilogue": "add", "bias": True, "parts": 4, **extra}
        write_kernel("gemm", name=f"four{number}", **entry)
    assert_passes_ruff(tmp_path)


@pytest.mark.parametrize(
    ("options", "word"),
    [
        ("gemm --n 8 --k 8 --weight-offset 1", "prologue"),
        ("gemm --n 8 --k 8 --early-loads --batch-invariant", "early_loads"),
        ("gemm --n 8 --k 8 --epilogue silu_mul --parts 4", "parts"),
    ],
)
def test_parameters_that_contradict_each_other_are_refused(options, word, kgen):
    assert_refused(kgen("render", *options.split()), word)


UNGATED = {"family": "gemm", "n": 20, "k": 40, "bias": True}
# Activations without a gate, each with the cases that reach what it has of its own.
OPTIONS = {
    "squared ReLU": (UNGATED | {"epilogue": "relu2"}, "one row", "NaN and infinity in 70 rows"),
    "GELU by tanh": (UNGATED | {"epilogue": "gelu_tanh"}, "one row", "large values"),
    "squared ReLU's gradient": (
        UNGATED | {"epilogue": "relu2", "backward": True},
        "gradients: normal",
    ),
}


@pytest.mark.kernels
@pytest.mark.parametrize("name", OPTIONS)
def test_an_option_passes_its_cases(name, write_kernel, device):
    entry, *cases = OPTIONS[name]
    assert_passes_cases(write_kernel(**entry), device, *cases)


@pytest.mark.slow
@pytest.mark.kernels
@pytest.mark.parametrize("name", OPTIONS)
def test_an_option_verifies(name, write_kernel, assert_verifies):
    assert_verifies(write_kernel(**OPTIONS[name][0]))
