"""Tests run kernels on the GPU if there is one, and in the mended interpreter if not."""

import gc
import os
import sys
from contextlib import nullcontext
from unittest import mock

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
os.environ["TRITON_INTERPRET"] = "0" if HAS_GPU else "1"  # before anything imports triton

from click.testing import CliRunner  # noqa: E402

from kgen.cli import main  # noqa: E402
from kgen.codegen.render import render_all  # noqa: E402
from kgen.kit.targets import GPUS  # noqa: E402
from kgen.runtime import interpreter, loader  # noqa: E402
from kgen.specs import spec  # noqa: E402
from kgen.verify import verifier as planning  # noqa: E402
from kgen.verify.job import Options  # noqa: E402
from kgen.verify.verifier import Verifier  # noqa: E402
from kgen.workspace import output  # noqa: E402
from kgen.workspace.project import Kernel  # noqa: E402

if not HAS_GPU:
    interpreter.mend()


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="Also run the tests marked slow.")
    parser.addoption(
        "--hopper-only",
        action="store_true",
        help="The tests marked kernels compile for no other GPU, as when another run does that.",
    )


def pytest_itemcollected(item):
    if item.nodeid.startswith("tests/models/"):
        item.add_marker("models")


def pytest_collection_finish():
    """Or the collector would walk all of torch and transformers for every few files parsed."""
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_unconfigure():
    gc.unfreeze()  # or Triton would report its objects as leaked


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("takes minutes; --slow runs it")
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(autouse=True)
def _private_jit_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("KGEN_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "jit"))


@pytest.fixture
def device():
    return "cuda" if HAS_GPU else "cpu"


@pytest.fixture
def write_kernel(tmp_path):
    """Renders a manifest entry into a temporary folder."""

    def write(family, **entry):
        parsed = spec.parse({"family": family, **entry})
        output.write(tmp_path, render_all([parsed], {}).texts)
        return Kernel(parsed, tmp_path / parsed.file_name)

    return write


@pytest.fixture
def load_kernel(write_kernel):
    """Renders a manifest entry and imports it."""
    return lambda family, **entry: loader.load_file(write_kernel(family, **entry).path)


@pytest.fixture(scope="session")
def without_a_gpu():
    """Its workers serve the whole session, since each takes seconds to start."""
    with Verifier(use_gpu=False) as shared:
        yield shared


@pytest.fixture(scope="session")
def verifier(without_a_gpu):
    with Verifier() if HAS_GPU else nullcontext(without_a_gpu) as shared:
        yield shared


@pytest.fixture(scope="session")
def interpreter_worker(without_a_gpu):
    with without_a_gpu.workers.worker("interpreter") as shared:
        return shared


@pytest.fixture(scope="session")
def compiler_worker(without_a_gpu):
    with without_a_gpu.workers.worker("compiler") as shared:
        return shared


@pytest.fixture
def running_workers(without_a_gpu, monkeypatch):
    """`kgen verify --no-gpu` takes the session's workers, and starts none."""
    monkeypatch.setattr(
        sys.modules["kgen.cli.verify"], "Verifier", lambda *_, **__: nullcontext(without_a_gpu)
    )


@pytest.fixture
def assert_verifies(verifier, pytestconfig, request):
    """All that `kgen verify --thorough` does on this machine must pass.

    Without --slow, portable tiles compile only for one GPU of each of the compiler's four paths.
    A GPU's time goes to running them, since compiling for other GPUs needs none.
    """
    paths = ("sm_80", "sm_90", "sm_100", "gfx942")
    gpus = [gpu for gpu in GPUS if gpu.architecture in paths or pytestconfig.getoption("--slow")]
    if request.node.get_closest_marker("kernels") and pytestconfig.getoption("--hopper-only"):
        gpus = [gpu for gpu in gpus if gpu.architecture == "sm_90"]
    gpus = [] if HAS_GPU else gpus

    def check(kernel, **options):
        with mock.patch.object(planning, "GPUS", gpus):
            report = verifier.verify(kernel, Options(thorough=True, **options))
        assert [f"{c.name} ({c.method}, {c.tiles}): {c.detail}" for c in report.failures] == []
        assert report.passed
        return report

    return check


@pytest.fixture
def kgen(tmp_path, monkeypatch):
    """Runs the command line in an empty folder."""
    monkeypatch.chdir(tmp_path)
    return lambda *words: CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
