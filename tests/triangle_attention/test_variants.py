"""Each branch of the triangle attention's templates is right and well formatted."""

from itertools import product

import pytest
from support import assert_keeps_its_contract, assert_passes_ruff

from kgen.kit import targets
from kgen.kit.errors import KgenError
from kgen.runtime import loader
from kgen.verify import cases
from kgen.verify.job import Job, Options, perform
from kgen.verify.report import Check

ATTENTION = {"family": "triangle_attention"}
VARIANTS = {
    "Boltz": ATTENTION | {"dim": 32, "heads": 1, "head_dim": 16, "dtype": "fp32"},
    "ragged": ATTENTION
    | {
        "dim": 24,
        "heads": 2,
        "head_dim": 6,
        "node": "ending",
        "transpose_bias": True,
        "bias": True,
    },
}


@pytest.mark.kernels
@pytest.mark.parametrize("entry", VARIANTS.values(), ids=VARIANTS)
def test_passes_the_verifiers_cases(entry, write_kernel, device):
    assert_keeps_its_contract(write_kernel(**entry), device)


@pytest.mark.kernels
def test_the_usual_size_fits_every_gpu(write_kernel, assert_verifies):
    assert_verifies(write_kernel(**ATTENTION), only="normal")


@pytest.mark.kernels
@pytest.mark.parametrize("split", [True, False])
@pytest.mark.parametrize(
    "case", ["attend: exponentials that vanish", "gradients: one row", "gradients: fractional mask"]
)
def test_float32_attention_adds_no_rounding_of_its_own(case, split, write_kernel, device):
    """A large bias is rounded once, and a key that has all the weight gives q and k exact zeros."""
    kernel = write_kernel(**ATTENTION, dtype="fp32", split_products=split, backward=True)
    harness = kernel.spec.family.harness(kernel.spec.parameters)
    (chosen,) = (each for each in harness.cases([]) if each.name.startswith(case))
    expected = cases.expect(chosen, harness.reference(), device, 0)
    cases.check(chosen, loader.load_file(kernel.path), expected, device, 0)


def test_rows_that_end_within_a_vector_fit_the_h100(write_kernel, compiler_worker):
    kernel = write_kernel(**ATTENTION, dim=116, head_dim=58, node="ending")
    job = Job(kernel, "compiled", targets.find("h100"), Options(only="normal"), "sm_90")
    checks = [event for event in compiler_worker.stream(perform, job) if isinstance(event, Check)]
    assert [(check.status, check.detail) for check in checks] == [("passed", "")]


@pytest.mark.slow
@pytest.mark.parametrize("dtypes", [("bf16", "bf16"), ("fp32", "bf16"), ("fp32", "fp32")], ids=str)
@pytest.mark.parametrize("dim", [128, 256])
def test_the_models_sizes_verify(dtypes, dim, write_kernel, assert_verifies):
    sizes = {"dim": dim, "heads": dim // 32}
    assert_verifies(write_kernel(**ATTENTION, **sizes, dtype=dtypes[0], compute_dtype=dtypes[1]))


def test_every_combination_of_switches_passes_ruff(write_kernel, tmp_path):
    types = [("bf16", "bf16"), ("fp32", "fp16"), ("fp32", "fp32")]
    gpus = [["h100"], [], ["a100", "b200", "rtx5090", "mi300x"]]
    forms = [
        ATTENTION,
        ATTENTION | {"dim": 2, "heads": 1, "head_dim": 2, "node": "ending"},
        ATTENTION | {"dim": 250, "heads": 16, "head_dim": 100, "transpose_bias": True},
    ]
    for number, (form, dtypes, bias, names) in enumerate(product(forms, types, (0, 1), gpus)):
        entry = form | dict(zip(("dtype", "compute_dtype"), dtypes, strict=True))
        write_kernel(**entry, bias=bias, targets=names, name=f"k{number}")
    assert_passes_ruff(tmp_path)


@pytest.mark.parametrize(
    ("entry", "reason"),
    [
        (ATTENTION | {"tile": {"maxnreg": 128}, "targets": ["mi300x"]}, "needs an NVIDIA GPU"),
        (ATTENTION | {"tile": {"block_hidden": 64}, "heads": 1}, "block_hidden is at most 32"),
    ],
)
def test_what_cannot_run_is_refused(entry, reason, write_kernel):
    with pytest.raises(KgenError, match=reason):
        write_kernel(**entry)
