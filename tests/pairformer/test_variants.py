"""Each branch of the attention's and the transition's templates is right and well formatted."""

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
TRANSITION = {"family": "transition"}
VARIANTS = {
    "attention, Boltz": ATTENTION | {"dim": 32, "heads": 1, "head_dim": 16, "dtype": "fp32"},
    "attention, ragged": ATTENTION
    | {
        "dim": 24,
        "heads": 2,
        "head_dim": 6,
        "node": "ending",
        "transpose_bias": True,
        "bias": True,
    },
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
@pytest.mark.parametrize("entry", [ATTENTION, TRANSITION], ids=lambda entry: entry["family"])
def test_the_usual_size_fits_every_gpu(entry, write_kernel, assert_verifies):
    assert_verifies(write_kernel(**entry), only="normal")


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


@pytest.mark.parametrize("family", ["trimul", "triangle_attention", "transition"])
def test_split_products_fit_blackwells_tensor_memory(family, write_kernel, compiler_worker):
    kernel = write_kernel(family, dtype="fp32", compute_dtype="fp32")
    job = Job(kernel, "compiled", targets.PORTABLE, Options(only="normal"), "sm_100")
    checks = [event for event in compiler_worker.stream(perform, job) if isinstance(event, Check)]
    assert [(check.status, check.detail) for check in checks] == [("passed", "")]


@pytest.mark.parametrize("family", ["trimul", "triangle_attention", "transition"])
def test_float32_products_are_split_unless_that_is_turned_off(family, write_kernel):
    exact = {"dtype": "fp32", "compute_dtype": "fp32"}
    assert "bf16x6" in write_kernel(family, **exact).path.read_text()
    assert "bf16x6" not in write_kernel(family, **exact, split_products=False).path.read_text()


@pytest.mark.slow
@pytest.mark.parametrize("family", ["triangle_attention", "transition"])
@pytest.mark.parametrize("dtypes", [("bf16", "bf16"), ("fp32", "bf16"), ("fp32", "fp32")], ids=str)
@pytest.mark.parametrize("dim", [128, 256])
def test_the_models_sizes_verify(family, dtypes, dim, write_kernel, assert_verifies):
    heads = {"heads": dim // 32} if family == "triangle_attention" else {}
    assert_verifies(
        write_kernel(family, dim=dim, dtype=dtypes[0], compute_dtype=dtypes[1], **heads)
    )


def test_every_combination_of_switches_passes_ruff(write_kernel, tmp_path):
    types = [("bf16", "bf16"), ("fp32", "fp16"), ("fp32", "fp32")]
    gpus = [["h100"], [], ["a100", "b200", "rtx5090", "mi300x"]]
    forms = [
        ATTENTION,
        ATTENTION | {"dim": 2, "heads": 1, "head_dim": 2, "node": "ending"},
        ATTENTION | {"dim": 250, "heads": 16, "head_dim": 100, "transpose_bias": True},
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
        (ATTENTION | {"tile": {"maxnreg": 128}, "targets": ["mi300x"]}, "needs an NVIDIA GPU"),
        (ATTENTION | {"tile": {"block_hidden": 64}, "heads": 1}, "block_hidden is at most 32"),
    ],
)
def test_what_cannot_run_is_refused(entry, reason, write_kernel):
    with pytest.raises(KgenError, match=reason):
        write_kernel(**entry)
