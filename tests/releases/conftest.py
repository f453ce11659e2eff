"""Earlier releases, read from git's history."""

import functools
import subprocess
import sys

import pytest
from support import ROOT

COMMITS = {"0.1.0": "b9c6236", "0.2.0": "c0c8829"}


@pytest.fixture(scope="session")
def checkout_of(tmp_path_factory):
    """The files of a release, in a folder that all tests share."""
    if not (ROOT / ".git").exists():
        pytest.skip("needs a clone with its history")

    @functools.cache
    def extract(version):
        folder = tmp_path_factory.mktemp("release")
        archive = subprocess.check_output(["git", "archive", COMMITS[version]], cwd=ROOT)
        subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
        return folder

    return extract


@pytest.fixture(params=COMMITS)
def release(request, checkout_of):
    return checkout_of(request.param)


@pytest.fixture
def model(tmp_path, device):
    """A tiny Llama, which is also saved in the project as `model`."""
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
    transformers.set_seed(0)
    built = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_attention_heads=2))
    built.save_pretrained(tmp_path / "model")
    return built.to(device).eval()


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a program in the project's folder, with these variables. It gives them all back."""
    monkeypatch.syspath_prepend(tmp_path)

    def execute(program, **variables):
        exec(program, variables)
        return variables

    yield execute
    for name in [name for name in sys.modules if name.partition(".")[0] in ("generated", "ram")]:
        del sys.modules[name]
