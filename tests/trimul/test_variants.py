"""Every branch of the TriMul templates is well formatted, and passes the verifier."""

from itertools import product

import pytest
from support import assert_keeps_its_contract, assert_passes_ruff

from kgen.kit.errors import KgenError
from kgen.kit.targets import find
from kgen.verify.job import Job, Options, perform

# Between them they take both designs through both directions, gates and kinds of padding.
VARIANTS = {
    "resident, competition": {"dim": 32, "hidden_dim": 16},
    "resident, OpenFold": {
        "dim": 24,
        "hidden_dim": 20,
        "dtype": "bf16",
        "gate": "output",
        "bias": True,
        "direction": "incoming",
    },
    "streamed, OpenFold": {
        "dim": 130,
        "hidden_dim": 20,
        "dtype": "fp16",
        "gate": "output",
        "bias": True,
        "direction": "incoming",
    },
    "streamed, float32": {"dim": 40, "hidden_dim": 16, "compute_dtype": "fp32", "bias": True},
}


@pytest.mark.kernels
@pytest.mark.parametrize("entry", VARIANTS.values(), ids=VARIANTS)
def test_passes_the_verifiers_cases(entry, write_kernel, device):
    assert_keeps_its_contract(write_kernel("trimul", **entry), device)


@pytest.mark.kernels
def test_the_streamed_design_fits_every_gpu(write_kernel, assert_verifies):
    """The files in generated/ show this for the resident one."""
    assert_verifies(write_kernel("trimul", dim=384), only="normal")


@pytest.mark.parametrize(("dim", "gate"), list(product((128, 192, 256), ("hidden", "output"))))
def test_a_gate_of_another_dtype_gets_code_of_its_own(dim, gate, write_kernel, compiler_worker):
    """The `output` gate waits in y, but a launch for b alone passes b in y's place."""
    kernel = write_kernel("trimul", dim=dim, gate=gate, dtype="fp32", compute_dtype="fp16")
    options = Options(only="a direct launch runs the right code")
    job = Job(kernel, "compiled", find("h100"), options, "sm_90")
    assert list(compiler_worker.stream(perform, job))[-1].status == "passed"


def test_every_combination_of_switches_passes_ruff(write_kernel, tmp_path):
    sizes = [(2, 16), (128, 128), (100, 32), (64, 48), (384, 128), (192, 256), (2047, 200)]
    types = [("fp32", "fp16"), ("bf16", "bf16"), ("fp16", "fp16"), ("fp32", "fp32")]
    forms = [
        {"gate": gate, "bias": bias, "direction": "incoming" if bias else "outgoing"}
        for gate, bias in product(("hidden", "output"), (False, True))
    ]
    gpus = [["h100"], [], ["a100", "b200", "rtx5090", "mi300x"]]
    for number, (size, dtypes, form, targets) in enumerate(product(sizes, types, forms, gpus)):
        names = ("dim", "hidden_dim", "dtype", "compute_dtype")
        entry = dict(zip(names, size + dtypes, strict=True))
        write_kernel("trimul", **entry, **form, targets=targets, name=f"k{number}")
    assert_passes_ruff(tmp_path)


@pytest.mark.parametrize(
    ("entry", "reason"),
    [
        ({"tile": {"tanh": True}, "targets": ["mi300x"]}, "tanh needs an NVIDIA GPU"),
        ({"tile": {"tanh": True}, "compute_dtype": "fp32"}, "16-bit compute_dtype"),
        ({"tile": {"num_stages": 5}}, "num_stages=5.*shared memory"),
        ({"tile": {"prefetch": True}, "targets": ["mi300x"]}, "prefetch needs an NVIDIA GPU"),
        ({"tile": {"block_hidden": 64}, "hidden_dim": 32}, "block_hidden is at most 32"),
        ({"tile": {"block_dim": 128}, "dim": 192}, "block_dim must divide 192"),
    ],
)
def test_a_tile_that_cannot_run_is_refused(entry, reason, write_kernel):
    with pytest.raises(KgenError, match=reason):
        write_kernel("trimul", **entry)


@pytest.mark.parametrize("key", ["identity", "back.identity"])
def test_a_pin_of_a_retired_field_changes_nothing(key, write_kernel):
    plain = write_kernel("trimul").path.read_text()
    assert write_kernel("trimul", tile={key: True}).path.read_text() == plain


def test_too_few_hidden_channels_are_refused(write_kernel):
    with pytest.raises(KgenError, match="hidden_dim: needs a whole number from 16 to 256"):
        write_kernel("trimul", dim=768, hidden_dim=2)
