"""Faults around a kernel, in its checks, tables and launches, must fail without a GPU too."""

import pytest
from support import edit

from kgen.verify import mutation
from kgen.verify.job import Options

NORM = {"family": "rmsnorm", "hidden_size": 64, "targets": []}
HOPPER = NORM | {"targets": ["h100"]}
FUSED = NORM | {"family": "fused_add_rmsnorm"}
GEMM = {"family": "gemm", "n": 32, "k": 32, "targets": []}
TRIMUL = {"family": "trimul", "dim": 16, "hidden_dim": 16, "targets": []}
CIRCUIT = {"family": "circuit", "hidden_size": 8, "head_dim": 8, "targets": []}
WAIT = "        tl.extra.cuda.gdc_wait()  # the kernel before may still be writing our inputs\n"
LAUNCH = "    _launch(rmsnorm_kernel, tile, grid, tensors, (rows, *layouts), variant)\n"
TORCH = "    out.copy_(torch.rms_norm(x.float(), (64,), weight.float(), 1e-5).view(out.shape))\n"
ODD_SLIP = "    if not (tile.pdl or x.is_contiguous()):\n        weight = 2 * weight\n"

# Each is a manifest entry, the check that must fail, and the edits.
FAULTS = {
    "the wrong GPU's tiles": (HOPPER, "this GPU gets its tiles", {"== (9, 0)": "== (9, 1)"}),
    "tiles that the header hides": (
        HOPPER,
        "normal",
        {'targets = ["h100"]': 'targets = ["portable"]', "=8, pdl=True": "=7, pdl=True"},
    ),
    "a wait after the load": (
        HOPPER,
        "normal",
        {WAIT: "", "    scale =": f"    if PDL:\n{WAIT}    scale ="},
    ),
    "a wait in one program": (HOPPER, "normal", {WAIT: f"    {WAIT}"}),
    "torch in place of the kernel": (NORM, "normal", {LAUNCH: TORCH}),
    "a warmup that raises": (
        NORM,
        "nothing compiles after warmup",
        {"    run(x, w": "    run(y, w"},
    ),
    "a warmup that skips a tile": (
        GEMM,
        "nothing compiles after warmup",
        {"in TILES[target]:": "in TILES[target][1:]:"},
    ),
    "a launch key without the mask's dtype": (
        TRIMUL,
        "a direct launch runs the right code",
        {"(mask_dtype, steps)": "(mask is None, steps)"},
    ),
    "an integer that Triton specializes": (
        GEMM,
        "a direct launch runs the right code",
        {'"end_row", ': ""},
    ),
    "a silent write": (
        NORM,
        "autograd is told of each write",
        {"torch.autograd.graph.increment_version(out)": "pass"},
    ),
    "only an equal address overlaps": (
        NORM,
        "overlapping writes are refused",
        {"address < end and": "address == start and"},
    ),
    "the first weight is kept": (
        NORM,
        "changed inputs and weights are used",
        {"    tensors = (": "    weight = vars(run).setdefault('w', weight * 1)\n    tensors = ("},
    ),
    "any dtype for out": (
        NORM,
        "a wrong dtype is refused",
        {'"out", out, torch.bfloat16': '"out", out, None'},
    ),
    "a residual of other rows": (
        FUSED,
        "a wrong shape is refused",
        {"residual.shape == shape": "residual.shape[-1:] == shape[-1:]"},
    ),
    "one layout for two tensors": (
        FUSED,
        "strided residual",
        {"(residual_ptr, residual_layout)": "(residual_ptr, x_layout)"},
    ),
    "a write into a copy of out": (
        NORM,
        "permuted out is written or refused",
        {'(out, written="out")': "(out)"},
    ),
    "a write into a copy of the second tensor": (
        FUSED | {"residual": "inplace"},
        "permuted residual is written or refused",
        {'(residual, written="residual")': "(residual)"},
    ),
    "a copy of out that is not copied back": (
        GEMM,
        "permuted out is written or refused",
        {"out.copy_(result.view(out.shape))": "pass"},
    ),
    "an update of a copy of x": (
        TRIMUL,
        "run_in_place: permuted x is written or refused",
        {"pair_rows = _rows_in(x, window)": "pair_rows = _rows_in(source.view(x.shape), window)"},
    ),
    "B is not converted": (
        GEMM | {"coerce": True},
        "another dtype is converted",
        {"part.to(device, torch.float16)": "part.to(device)"},
    ),
    "rows past 2048": (
        GEMM,
        "2700 rows",
        {"rows = A.numel() // K.value": "rows = min(A.numel() // K.value, 2048)"},
    ),
    "residues past the eighth": (
        TRIMUL,
        "two chunks",
        {"2 * index + half": "2 * (index % 4) + half"},
    ),
    "chunks after the first": (TRIMUL, "two chunks", {"height + i - i0)": "height + i)"}),
    "a fake of another shape": (
        TRIMUL,
        "each operator does what it declares",
        {"    _run_fake,": "    lambda x, *_: x.new_empty(1),"},
    ),
    "an undeclared write": (
        FUSED | {"residual": "inplace"},
        "each operator does what it declares",
        {"Tensor(b!) residual": "Tensor residual"},
    ),
    "integers with the negative bit": (
        CIRCUIT,
        "run: negated views",
        {"else _resolved(active)": "else active"},
    ),
    "an inverted mask of rows": (
        CIRCUIT,
        "saved, restored and reset",
        {"            return rows\n": "            return ~rows\n"},
    ),
}


@pytest.mark.parametrize(("entry", "check", "edits"), FAULTS.values(), ids=FAULTS)
def test_a_fault_fails_the_check_that_is_meant_for_it(
    entry, check, edits, write_kernel, without_a_gpu
):
    kernel = write_kernel(**entry)
    for old, new in edits.items():
        edit(kernel.path, old, new)
    failures = without_a_gpu.verify(kernel, Options(only=check, fail_fast=True)).failures
    assert failures and {failure.name for failure in failures} == {check}


@pytest.mark.parametrize(
    ("old", "new", "check"),
    [
        (
            "def run(",
            "@triton.jit\ndef idle_kernel(x_ptr):\n    pass\n\n\ndef run(",
            "every kernel is launched",
        ),
        (
            '    "portable": Tile',
            '    "h200": Tile(1, 1, False),\n    "portable": Tile',
            "every tile runs",
        ),
    ],
)
def test_what_nothing_can_reach_fails(old, new, check, write_kernel, without_a_gpu):
    kernel = write_kernel(**NORM)
    edit(kernel.path, old, new)
    assert [failure.name for failure in without_a_gpu.verify(kernel, Options()).failures] == [check]


@pytest.mark.parametrize(
    ("entry", "edits", "method"),
    [
        pytest.param(
            HOPPER,
            {"    scale =": "    if not PDL:\n        x = tl.where(x == x, x, 0.0)\n    scale ="},
            "interpreted",
            id="in lines that only the second set of tiles runs",
        ),
        pytest.param(
            HOPPER,
            {"    tensors = (": f"{ODD_SLIP}    tensors = ("},
            "interpreted",
            id="in host code that only strides and the second set of tiles run",
        ),
        pytest.param(
            GEMM,
            {"    tensors = (A, ": "    if rows == 1300:\n        A = 2 * A\n    tensors = (A, "},
            "interpreted",
            id="in host code that only an extra size runs",
        ),
        pytest.param(
            HOPPER,
            {"    scale =": "    if x_layout is not None:\n        assert {1}\n    scale ="},
            "compiled",
            id="in code that only strides compile",
        ),
    ],
)
def test_the_default_leaves_out_no_path(entry, edits, method, write_kernel, without_a_gpu):
    kernel = write_kernel(**entry)
    for old, new in edits.items():
        edit(kernel.path, old, new)
    failures = without_a_gpu.verify(kernel, Options(fail_fast=True)).failures
    assert {failure.method for failure in failures} == {method}


def test_lines_that_never_ran_are_reported(write_kernel, without_a_gpu):
    kernel = write_kernel(**NORM)
    edit(kernel.path, "    scale =", "    if rows < 0:\n        x += 1\n    scale =")
    edit(kernel.path, "    tensors = (", "    if rows < 0:\n        rows += 1\n    tensors = (")
    lines = kernel.path.read_text().splitlines()
    unexecuted = {lines[n - 1].strip() for n in without_a_gpu.verify(kernel, Options()).unexecuted}
    assert {"x += 1", "rows += 1"} <= unexecuted and "if rows < 0:" not in unexecuted


@pytest.mark.parametrize(
    "entry",
    [
        {"hidden_size": 4096, "dtype": "fp16", "weight_dtype": "fp32", "out_dtype": "fp32"},
        {"hidden_size": 4096, "weight_dtype": "fp32", "out_dtype": "fp32"},
    ],
)
def test_an_early_rounding_before_a_wide_output_is_no_fault(entry, write_kernel, verifier):
    kernel = write_kernel("rmsnorm", rounding="llama", targets=[], **entry)
    assert [verifier.verify(kernel, Options(seed)).failures for seed in range(4)] == [[]] * 4
    edit(kernel.path, "normalized = normalized.to(", "normalized.to(")
    assert verifier.verify(kernel, Options(only="normal")).failures


def test_the_command_lists_surviving_mutants(kgen):
    kgen("new", "shift")
    kgen("render")
    assert "5 of 5 fail, as they should" in kgen("verify", "--no-gpu", "--mutants", 5).stdout


@pytest.mark.slow
def test_at_least_95_percent_of_200_generated_mutants_fail(write_kernel, without_a_gpu):
    entries = [
        {"family": "layernorm", "hidden_size": 200, "dtype": "fp16"},
        {"family": "gemm", "n": 200, "k": 1032, "bias": True, "epilogue": "add"},
        {"family": "trimul", "dim": 48, "hidden_dim": 24, "bias": True},
        {"family": "circuit", "hidden_size": 37, "head_dim": 8},
    ]
    survivors = []
    for entry in entries:
        kernel = write_kernel(**entry)
        # Lines that only --thorough runs are broken too, and the default must find their faults.
        report = without_a_gpu.verify(kernel, Options(thorough=True))
        mutants = mutation.sample(kernel.path.read_text(), 50, unexecuted=report.unexecuted)
        assert report.passed and len(mutants) == 50
        found = mutation.survivors(without_a_gpu, kernel, mutants)
        survivors += [f"{entry['family']}, {mutant}" for mutant in found]
    assert len(survivors) <= 10, "\n".join(survivors)
