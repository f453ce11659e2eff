"""`generated.model`: the patcher where kgen is not installed."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, assert_passes_ruff, assert_refused, edit

PROGRAM = """
import sys, torch, transformers
if sys.argv[1] == "cpu":  # for what Triton's own interpreter gets wrong
    from kgen.runtime import interpreter
    interpreter.mend()
sys.modules |= {name: None for name in ("kgen", *sys.modules) if name.partition(".")[0] == "kgen"}

from generated.model import Patch, load, patch

model = transformers.AutoModelForCausalLM.from_pretrained("model").to(sys.argv[1])
options = {"inputs": torch.tensor([[5, 9, 2]], device=model.device), "max_new_tokens": 3}
expected = model.generate(**options)
with patch(model, strict=True) as result:
    assert torch.equal(model.generate(**options), expected)
assert type(result) is Patch and list(result.left) == ["model.embed_tokens"], str(result)
assert any(name.startswith("decode_attention") for name in result.calls)
loaded = load("model", strict=True)
assert "generate" in vars(loaded) and torch.equal(loaded.generate(**options), expected)
other = torch.nn.Linear(2, 3).to(model.device)
assert "the manifest has no gemm with n = 3" in patch(other).left[""]

ids = options["inputs"]
expected = torch.autograd.grad(model.train()(ids, labels=ids).loss, model.lm_head.weight)
with patch(model, strict=True, training=True) as result:
    got = torch.autograd.grad(model(ids, labels=ids).loss, model.lm_head.weight)
torch.testing.assert_close(got, expected, rtol=1e-3, atol=2e-5)
assert result.calls.total() == 2 * 5 + 2, str(result)  # whole layers, a norm and the loss
"""


@pytest.fixture
def project(tiny_model, kgen):
    tiny_model("qwen3").save_pretrained("model")
    assert kgen("init", "--model", "model", "--training").exit_code == 0
    assert kgen("render").exit_code == 0


def test_it_generates_and_trains_without_kgen(project, device):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", PROGRAM, device], check=True, env=environment)


def test_tritons_own_interpreter_is_refused_with_the_cure(project):
    program = "import torch, generated.model; generated.model.patch(torch.nn.Linear(2, 3))"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "TRITON_INTERPRET": "1"}
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, env=environment)
    assert b"ValueError: TRITON_INTERPRET" in done.stderr and b"interpreter.mend()" in done.stderr


def test_it_is_the_very_patcher_and_passes_ruff(project):
    for path in (ROOT / "kgen/patcher").rglob("*.py"):
        name = path.relative_to(ROOT / "kgen/patcher")
        if str(name) != "__init__.py":
            assert Path("generated/model", name).read_text().endswith(path.read_text())
    assert_passes_ruff(Path("generated"))


def test_its_files_are_checked_kept_and_pruned_like_any_other(project, kgen):
    block = Path("generated/model/block.py")
    assert kgen("render", "--check").exit_code == 0
    edit(block, "import sys\n", "import sys  # mine\n")
    assert "changed: generated/model/block.py" in kgen("render", "--check").stdout
    kgen("render")
    (kept,) = block.parent.glob("block.py.*.orig")
    assert "# mine" in kept.read_text() and "# mine" not in block.read_text()

    Path("generated/model/mine.py").write_text("")
    edit(Path("kgen.toml"), "patcher = true", "patcher = false")
    kgen("render", "--prune")
    assert [path.name for path in block.parent.rglob("*.py")] == ["mine.py"]


def test_it_hides_no_kernel(kgen):
    entry = '[[kernel]]\nfamily = "rmsnorm"\nhidden_size = 8\nname = "model"\n'
    Path("kgen.toml").write_text(f"patcher = true\n{entry}")
    assert_refused(kgen("render"), "patcher", "would hide")
