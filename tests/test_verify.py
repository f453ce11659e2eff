"""`kgen verify`: what it runs, and what it says."""

import json
import os
import shlex
from pathlib import Path

import pytest
from support import ROOT, assert_refused, edit

from kgen.kit import targets
from kgen.runtime.gpu import Gpu
from kgen.verify.job import Job, Options, perform
from kgen.verify.report import Check, Report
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
    jobs = [job for job in plan(SHOWCASE[name], Options(), None) if job.architecture in wanted]
    events = (event for job in jobs for event in compiler_worker.stream(perform, job))
    checks = [event for event in events if isinstance(event, Check)]
    assert [check for check in checks if check.status != "passed"] == []
    assert {check.architecture for check in checks} == wanted


def test_a_failure_names_the_case_the_element_and_a_command_that_repeats_it(kgen):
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
    monkeypatch.setattr(Verifier, "verify", lambda *_: Report(path, checks))
    output = kgen("verify", path, "--no-gpu").stdout
    assert output.count("repeat with") == 5 and "7 more, which --json lists" in output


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
