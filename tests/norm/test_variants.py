"""Every branch of the norm template is well formatted, and passes the verifier."""

from itertools import product

import pytest
from support import assert_passes_cases, assert_passes_ruff

VARIANTS = {
    "one column": {"family": "rmsnorm", "hidden_size": 1},
    "odd rows": {"family": "layernorm", "hidden_size": 100, "dtype": "fp16"},
    "five chunks": {"family": "fused_add_rmsnorm", "hidden_size": 640, "residual": "return"},
    "gemma": {"family": "rmsnorm", "hidden_size": 5376, "weight_offset": 1, "eps": 1e-6},
    "added after": {"family": "rmsnorm", "hidden_size": 1152, "epilogue": "add"},
    "chunks added after": {"family": "rmsnorm", "hidden_size": 96, "epilogue": "add"},
    "a loop added after": {"family": "rmsnorm", "hidden_size": 17_000, "epilogue": "add"},
    "llama in place": {
        "family": "fused_add_rmsnorm",
        "hidden_size": 576,
        "rounding": "llama",
        "residual": "inplace",
    },
    "mixed dtypes": {
        "family": "fused_add_rmsnorm",
        "hidden_size": 256,
        "dtype": "fp16",
        "weight_dtype": "fp32",
        "out_dtype": "fp32",
        "residual": "return",
        "coerce": True,
    },
    "looped layernorm": {"family": "layernorm", "hidden_size": 20_000, "dtype": "fp32"},
    "looped in place": {
        "family": "fused_add_rmsnorm",
        "hidden_size": 65_536,
        "residual": "inplace",
    },
}


@pytest.mark.kernels
@pytest.mark.parametrize("entry", VARIANTS.values(), ids=VARIANTS)
def test_verifies(entry, write_kernel, assert_verifies):
    assert_verifies(write_kernel(**entry))


def test_every_combination_of_switches_passes_ruff(write_kernel, tmp_path):
    rms = [{}, {"rounding": "llama", "weight_offset": 1}]
    kinds = [
        {"family": "layernorm"},
        *({"family": "rmsnorm", **options} for options in rms),
        *(
            {"family": "fused_add_rmsnorm", "residual": residual, **options}
            for residual, options in product(("discard", "return", "inplace"), rms)
        ),
    ]
    types = [{}, {"dtype": "fp32"}, {"out_dtype": "fp32", "weight_dtype": "fp32"}, {"coerce": True}]
    gpus = [["h100"], [], ["a100", "b200", "mi300x"]]
    combinations = product(kinds, types, (1, 100, 128, 384, 640, 4096, 5376, 20_001, 2**20), gpus)
    for number, (kind, options, size, targets) in enumerate(combinations):
        if kind.get("residual") != "inplace" or not options.keys() & {"out_dtype", "coerce"}:
            write_kernel(**kind, **options, hidden_size=size, targets=targets, name=f"k{number}")
    assert_passes_ruff(tmp_path)


@pytest.mark.kernels
@pytest.mark.parametrize("size", [100, 96, 17_000], ids=["whole", "chunks", "a loop"])
def test_a_scale_after_the_add(size, write_kernel, device):
    kernel = write_kernel("rmsnorm", hidden_size=size, epilogue="add_scale")
    assert_passes_cases(kernel, device, "normal", "strided scale")
