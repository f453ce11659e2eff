"""Every branch of the quantized_gemm template is well formatted, and passes the verifier."""

from itertools import product

import pytest
import torch
from mutation import assert_a_case_tells
from support import assert_passes_cases, assert_passes_ruff, edit

from kgen.families.gemm import properties
from kgen.kit.compare import MismatchError
from kgen.kit.errors import KgenError
from kgen.kit.tensors import Tensors
from kgen.runtime import loader
from kgen.specs import spec

# Each with the cases that reach what it has of its own.
VARIANTS = {
    "GPTQ": (
        {"n": 72, "k": 416, "weights": "int4", "zero_points": True, "act_order": True}
        | {"bias": True, "prologue": "rmsnorm", "early_loads": True, "dtype": "bf16", "parts": 4},
        [f"{rows} rows and 4 weights, two of 4 rows" for rows in (1, 16)],
    ),
    "gated int8": (
        {"n": 80, "k": 96, "weights": "int8", "group_size": 32, "epilogue": "silu_mul"},
        ["1 rows and 2 weights", "64 rows and 2 weights", "70 rows, a large scale"],
    ),
    "FP8 blocks": (
        {"n": 200, "k": 256, "weights": "fp8", "scale_rows": 128, "fp8_activations": True}
        | {"epilogue": "add", "prologue": "rmsnorm", "dtype": "bf16"},
        ["70 rows, a group of zeros", "1 row, NaN and infinity"],
    ),
    "a result in FP8": (
        {"n": 512, "k": 128, "weights": "fp8", "group_size": 0, "fp8_activations": True}
        | {"epilogue": "silu_mul", "prologue": "rmsnorm", "fp8_output": True, "dtype": "bf16"},
        ["70 rows, heavy tails"],
    ),
    "an input in FP8": (
        {"n": 136, "k": 384, "weights": "fp8", "scale_rows": 128, "fp8_activations": True}
        | {"epilogue": "add", "fp8_input": True},
        ["padded rows"],
    ),
    "FP8 rows of any length": (
        {"n": 33, "k": 100, "weights": "fp8", "group_size": 0, "epilogue": "gelu"},
        ["every FP8 value"],
    ),
}


@pytest.mark.kernels
@pytest.mark.parametrize(("entry", "cases"), VARIANTS.values(), ids=VARIANTS)
def test_variant_verifies(entry, cases, write_kernel, assert_verifies, device):
    kernel = write_kernel("quantized_gemm", **entry)
    for case in [None] if device == "cuda" else cases:
        assert_verifies(kernel, only=case)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("scale_dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_a_large_scale_does_not_overflow(dtype, scale_dtype, load_kernel, device):
    module = load_kernel("quantized_gemm", n=16, k=32, weights="int4", group_size=32, dtype=dtype)
    nines = torch.full((16, 4), 0x99999999 - 2**32, dtype=torch.int32, device=device)
    scales = torch.full((16, 1), 4096, dtype=scale_dtype, device=device)
    for rows in (1, 20):
        A = torch.full((rows, 32), 2**-6, dtype=dtype, device=device)
        assert module.run(A, nines, scales).unique().tolist() == [32 * 4096 / 64]


@pytest.mark.slow
@pytest.mark.parametrize("name", VARIANTS)
def test_every_case_of_a_variant_verifies(name, write_kernel, assert_verifies):
    assert_verifies(write_kernel("quantized_gemm", **VARIANTS[name][0]))


def test_far_rows_are_compared_with_rows_that_are_rounded_alike(write_kernel, monkeypatch, device):
    if device == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("runs Hopper's tiles")
    monkeypatch.setattr(properties, "_MANY_ELEMENTS", 2**15)
    entry = {"n": 32, "k": 128, "weights": "fp8", "fp8_activations": True, "targets": ["h100"]}
    kernel = write_kernel("quantized_gemm", **entry)
    harness = kernel.spec.family.harness(kernel.spec.parameters)
    (promise,) = (each for each in harness.promises() if each.name == "past 2^31 elements")

    def check():
        module = loader.load_file(kernel.path)
        with loader.steered(module, kernel.spec.targets[0]):
            promise.check(module, Tensors(device))

    check()
    edit(kernel.path, "A[1] + row.to(tl.int64)", "A[1] + row % 640")
    with pytest.raises(MismatchError, match="far into the batch"):
        check()


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ({"weights": "int4", "dtype": "fp32"}, "need float16 or bfloat16"),
        ({"weights": "int3"}, "weights"),
        ({"weights": "int4", "group_size": 96}, "group_size: needs 0 or a power of two"),
        ({"weights": "int8", "k": 100}, "k: .* multiple of 32"),
        ({"weights": "int8", "fp8_activations": True}, "fp8_activations: is not for"),
        ({"weights": "fp8", "fp8_input": True}, "fp8_input: needs fp8_activations"),
        ({"weights": "fp8", "fp8_output": True}, "fp8_output: needs a gated epilogue"),
        ({"weights": "fp8", "zero_points": True}, "zero_points: is not for"),
        ({"weights": "fp8", "scale_rows": 128, "epilogue": "silu_mul"}, "each half of n"),
    ],
)
def test_what_no_kernel_reads_is_refused(entry, words):
    with pytest.raises(KgenError, match=words):
        spec.parse({"family": "quantized_gemm", "n": 200, "k": 256, **entry})


def test_every_combination_of_switches_passes_ruff(write_kernel, tmp_path):
    formats = [
        {"weights": "int4"},
        {"weights": "int4", "zero_points": True, "act_order": True},
        {"weights": "int8", "group_size": 0},
        {"weights": "fp8", "group_size": 0},
        {"weights": "fp8", "group_size": 0, "fp8_activations": True},
        {"weights": "fp8", "scale_rows": 128, "fp8_activations": True},
    ]
    options = [
        {},
        {"bias": True, "prologue": "rmsnorm", "early_loads": True, "alpha": 0.5, "dtype": "bf16"},
        {"prologue": "rmsnorm", "rounding": "llama", "weight_offset": 1, "targets": []},
        {"bias": True, "targets": ["a100", "b200", "mi300x"]},
    ]
    shapes, epilogues = [(256, 128), (28672, 14336)], ("none", "silu_mul", "add")
    for number, (form, extra, (n, k), epilogue) in enumerate(
        product(formats, options, shapes, epilogues)
    ):
        entry = form | extra | {"n": n, "k": k, "epilogue": epilogue}
        write_kernel("quantized_gemm", name=f"k{number}", **entry)
        if epilogue == "add":
            write_kernel("quantized_gemm", name=f"four{number}", parts=4, **entry)
        if "fp8_activations" in entry and "prologue" not in entry:
            write_kernel("quantized_gemm", name=f"in{number}", fp8_input=True, **entry)
        if "fp8_activations" in entry and epilogue == "silu_mul":
            ending = {"fp8_output": True, "early_loads": False}
            write_kernel("quantized_gemm", name=f"out{number}", **entry | ending)
    assert_passes_ruff(tmp_path)


FP4 = {"family": "quantized_gemm", "n": 48, "k": 96}
# Four-bit floats, each with the cases that reach what it has of its own.
OPTIONS = {
    "MXFP4": (
        FP4 | {"weights": "mxfp4", "epilogue": "silu_mul"},
        "one row",
        "70 rows, large values",
    ),
    "NVFP4": (
        FP4 | {"weights": "nvfp4", "epilogue": "relu2", "bias": True, "dtype": "bf16"},
        "1 rows and 3 weights",
        "70 rows in parts of (9, 1, 38)",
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


@pytest.mark.parametrize(
    ("old", "new"),
    [("0x81C081C0", "0x01C001C0"), ("<< 23, 1 << 22", "+ 1 << 23, 1 << 22")],
    ids=["no sign", "a scale's bias of 126"],
)
def test_a_wrong_fp4_is_caught(old, new, write_kernel, device):
    assert_a_case_tells(write_kernel(**FP4, weights="mxfp4"), device, "one row", old, new)
