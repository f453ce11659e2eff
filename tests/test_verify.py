"""`kgen verify`: what it runs, and what it says."""

import json
import os
import shlex
from pathlib import Path

import pytest
import torch
from support import ROOT, assert_refused, edit

from kgen.kit import targets
from kgen.kit.errors import KgenError
from kgen.runtime.gpu import Gpu
from kgen.verify import valueless
from kgen.verify.job import Job, Options, perform
from kgen.verify.report import ONLY_REPEATS, Check, Report
from kgen.verify.verifier import Verifier, plan
from kgen.workspace import project

SHOWCASE = {k.spec.name: k for k in project.select_on_disk(ROOT / "pyproject.toml", [])}


def slow_unless_a_norm(name):
    """The other families take minutes to interpret at full size; test_variants has small ones."""
    is_norm = SHOWCASE[name].spec.family.name.endswith("norm")
    return pytest.param(name, marks=[] if is_norm else [pytest.mark.slow])


@pytest.mark.parametrize("name", [slow_unless_a_norm(name) for name in SHOWCASE])
def test_the_showcase_verifies(name, assert_verifies):
    assert_verifies(SHOWCASE[name])


# These have a sibling that takes the same paths through the compiler.
SIBLINGS = ("gemm_n4096_k14336_fp16", "trimul_d128_h128_fp32")


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n in SIBLINGS)) for n in SHOWCASE]
)
def test_the_showcase_compiles_everywhere(name, compiler_worker):
    """For one GPU of each kind. sm_86 has the instructions of sm_80 and the memory of sm_89."""
    wanted = {"sm_80", "sm_89", "sm_90", "sm_100", "sm_120", "gfx942"}
    planned = plan(SHOWCASE[name], Options(thorough=True), None)
    jobs = [job for job in planned if job.architecture in wanted]
    events = (event for job in jobs for event in compiler_worker.stream(perform, job))
    checks = [event for event in events if isinstance(event, Check)]
    assert [check for check in checks if check.status != "passed"] == []
    assert {check.architecture for check in checks} == wanted


def test_a_failure_names_the_case_the_element_and_a_command_that_repeats_it(kgen, running_workers):
    path = Path(kgen("render", "rmsnorm", "--hidden-size", 64).stdout.strip())
    edit(path, "tl.constexpr(1e-5)", "tl.constexpr(1e-6)")
    result = kgen("verify", path, "--no-gpu", "--case", "tiny values")
    assert result.exit_code == 1
    assert f"FAIL {path}" in result.stdout and "worst: result[" in result.stdout

    command = result.stdout.split("repeat with: ")[1].splitlines()[0]
    repeated = kgen(*shlex.split(command)[1:], "--no-gpu", "--json")
    (report,) = json.loads(repeated.stdout)["files"]
    assert (report["passed"], report["proved"]) == (False, ["compiled"])
    statuses = {(check["method"], check["status"]) for check in report["checks"]}
    assert statuses == {("interpreted", "failed"), ("compiled", "passed"), ("gpu", "not run")}


def test_many_failures_are_counted_and_only_the_first_shown(kgen, write_kernel, monkeypatch):
    path = write_kernel("rmsnorm", hidden_size=8).path
    checks = [Check("interpreted", "h100", f"case {n}", "failed", "wrong") for n in range(12)]
    monkeypatch.setattr(Verifier, "verify_all", lambda *_: iter([Report(path, checks)]))
    output = kgen("verify", path, "--no-gpu").stdout
    assert output.count("repeat with") == 5 and "7 more, which --json lists" in output


def test_what_the_default_leaves_out_is_listed_and_thorough_runs_it(write_kernel, without_a_gpu):
    kernel = write_kernel("rmsnorm", hidden_size=64)
    reports = [without_a_gpu.verify(kernel, Options(thorough=each)) for each in (False, True)]
    default, thorough = (
        {(c.method, c.tiles, c.architecture, c.name): c for c in report.checks}
        for report in reports
    )
    left_out = {key for key, check in default.items() if check.detail == ONLY_REPEATS}
    assert default.keys() == thorough.keys()
    assert {default[key].status for key in left_out} == {"not run"}
    assert {thorough[key].status for key in left_out} == {"passed"}
    assert {key[0] for key in left_out} == {"interpreted", "compiled"}
    compiled_for = {check.architecture for check in default.values() if check.resources}
    assert compiled_for == {"sm_90", "sm_86", "gfx942"}


def test_a_wide_gemm_is_tried_narrow_and_its_wide_cases_are_listed(
    write_kernel, interpreter_worker
):
    job = next(plan(write_kernel("gemm", n=320, k=16, targets=[]), Options(), None))
    checks = [event for event in interpreter_worker.stream(perform, job) if type(event) is Check]
    statuses = {check.name: check.status for check in checks}
    assert "failed" not in statuses.values()
    assert statuses["normal"] == statuses["strided A, at N = 192"] == "passed"
    assert statuses["strided A"] == "not run"


@pytest.fixture
def own_harness(kgen):
    """Adds a line to a new family's harness, and gives its place."""
    kgen("new", "square")
    kgen("render")
    path = Path("kgen_families/square/harness.py")

    def add(line):
        path.write_text(text := f"{path.read_text()}\n    {line}\n")
        return f"{path}:{len(text.splitlines())}"

    return add


def test_an_error_in_a_reference_is_not_blamed_on_the_file(kgen, own_harness):
    place = own_harness("def run(self, x): return x.sqare()")
    result = kgen("verify", "--no-gpu", "--jobs", 1, "--case", "normal")
    assert_refused(result, f"{place}:", "the reference", "sqare")


@pytest.mark.parametrize("method", ["own_cases", "own_promises", "reference", "usual_values"])
def test_nor_is_an_error_in_the_rest_of_a_harness(method, own_harness, interpreter_worker):
    place = own_harness(f"def {method}(self, *_): return 1 / 0")
    (kernel,) = project.select_on_disk(None, [])
    job = Job(kernel, "interpreted", targets.PORTABLE, Options(only="normal"))
    with pytest.raises(KgenError, match=f"{place}: .* raised ZeroDivisionError"):
        list(interpreter_worker.stream(perform, job))


def test_an_error_in_a_harness_that_calls_the_file_gives_its_place(own_harness, interpreter_worker):
    imported = "__import__('kgen.kit.harness').kit.harness"
    place = own_harness(f"def own_promises(self): yield {imported}.Promise('p', lambda *_: 1 / 0)")
    (kernel,) = project.select_on_disk(None, [])
    job = Job(kernel, "interpreted", targets.PORTABLE, Options(only="p"))
    *_, check = interpreter_worker.stream(perform, job)
    assert check.status == "failed" and f"{place} raised ZeroDivisionError" in check.detail


@pytest.mark.parametrize("method", ["contiguous", "float", "resolve_neg"])
def test_a_skipped_copy_has_the_form_of_a_real_one(method):
    def form(tensor):
        copy = getattr(tensor, method)()
        return copy is tensor, copy.dtype, copy.stride(), copy.is_neg(), copy.requires_grad

    x = torch.zeros(2048, 1024, dtype=torch.bfloat16)
    tensors = [x, x.T, x[:, ::2], x.float(), torch._neg_view(x.T), x.T.detach().requires_grad_()]
    with valueless.skipping_torch():
        skipped = list(map(form, tensors))
    assert skipped == list(map(form, tensors))


def test_it_tests_the_bytes_on_disk_after_an_edit_of_the_same_length(write_kernel, verifier):
    kernel, options = write_kernel("rmsnorm", hidden_size=64), Options(only="tiny values")
    assert verifier.verify(kernel, options).passed
    before = kernel.path.stat()
    edit(kernel.path, "HIDDEN + EPS", "HIDDEN * EPS")
    os.utime(kernel.path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert not verifier.verify(kernel, options).passed


def test_code_that_only_the_interpreter_accepts_fails(write_kernel, verifier):
    kernel = write_kernel("rmsnorm", hidden_size=64)
    edit(kernel.path, "    out = _affine", "    assert [n for n in {1}]\n    out = _affine")
    methods = {check.method for check in verifier.verify(kernel, Options(only="normal")).failures}
    assert "compiled" in methods and "interpreted" not in methods


def test_a_dependent_launch_that_does_not_wait_fails(write_kernel, compiler_worker):
    kernel = write_kernel("rmsnorm", hidden_size=64)
    edit(kernel.path, "tl.extra.cuda.gdc_wait()", "pass")
    job = Job(kernel, "compiled", targets.find("h100"), Options(only="normal"), "sm_90")
    *_, check = compiler_worker.stream(perform, job)
    assert check.status == "failed" and "gdc_wait" in check.detail


def test_a_file_that_cannot_be_imported_fails(write_kernel, verifier):
    kernel = write_kernel("rmsnorm", hidden_size=64)
    edit(kernel.path, "import math", "import maths")
    assert {check.name for check in verifier.verify(kernel, Options()).failures} == {"import"}


@pytest.mark.parametrize(
    ("architecture", "on_gpu", "interpreted"),
    [
        ("sm_90", ["h100", "portable"], ["a100"]),
        ("sm_89", ["portable"], ["h100", "a100"]),
        (None, [], ["h100", "a100", "portable"]),
    ],
)
def test_every_set_of_tiles_runs_somewhere(architecture, on_gpu, interpreted, write_kernel):
    kernel = write_kernel("rmsnorm", hidden_size=8, targets=["h100", "a100"])
    jobs = list(plan(kernel, Options(), architecture and Gpu("", architecture, "", "")))
    assert [job.tiles.name for job in jobs if job.method == "gpu"] == on_gpu
    assert [job.tiles.name for job in jobs if job.method == "interpreted"] == interpreted


def test_what_cannot_be_verified_is_refused(kgen):
    Path("plain.py").write_text("x = 1\n")
    assert_refused(kgen("verify", "plain.py"), "no kgen header")
    Path("kgen.toml").write_text('[[kernel]]\nfamily = "rmsnorm"\nhidden_size = 8\nname = "k"\n')
    assert_refused(kgen("verify"), "run `kgen render`")
    kgen("render")
    edit(Path("kgen.toml"), "8", "16")
    assert_refused(kgen("verify", "k"), "other parameters")
    edit(Path("generated/k.py"), "format = 2", "format = 4")
    assert_refused(kgen("verify", "generated/k.py"), "format 4", "upgrade")
