"""`generated.model`: the patcher where kgen is not installed."""

import copy
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from generating import assert_same_scores, left_padded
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
    assert kgen("init", "--model", "model", "--training", "--fallbacks").exit_code == 0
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
    for path in Path("generated/model").rglob("*.py"):
        if (name := path.relative_to("generated/model")) != Path("__init__.py"):
            assert path.read_text().endswith((ROOT / "kgen/patcher" / name).read_text())
    assert_passes_ruff(Path("generated"))


def test_llama_8bs_folder_can_be_reviewed(kgen):
    kgen("init", "--model", ROOT / "docs/benchmarks/models/llama-8b.json")
    kgen("render")
    paths = {path for path in Path("generated").rglob("*") if path.is_file()}
    assert sum(path.read_text().count("\n") for path in paths) < 8000
    unused = "paged|lora|protein|training|expert|quantized|packed|checkpoints|modules/|mistral"
    assert [path for path in paths if re.search(unused, str(path))] == []
    readme = Path("generated/model/README.md")
    rows = re.findall(r"^\| `(.*?)` \| \S.* \|$", readme.read_text(), re.MULTILINE)
    assert {Path("generated", name) for name in rows} == paths - {readme}


@pytest.mark.parametrize("targets", ["all-linear", None], ids=["all projections", "peft's choice"])
def test_a_folder_for_rollouts(targets, tiny_model, kgen, vendored, device):
    """It is in bfloat16, and serves float32 weights under autocast."""
    peft = pytest.importorskip("peft")
    model = tiny_model(num_hidden_layers=1)
    model.config.save_pretrained("model")
    options = ("--paged", "--lora", 2, "--dtype", "bf16")
    assert kgen("init", "--model", "model", *options).exit_code == kgen("render").exit_code == 0
    settings = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
    plain = copy.deepcopy(model := peft.get_peft_model(model, settings))
    patch = vendored().patch(model)
    options = left_padded([[5], [7, 11]], device) | {"max_new_tokens": 2}
    with torch.autocast(device, torch.bfloat16):
        assert_same_scores(model, plain, options | {"sequence_bias": [[[7], 100.0]]}, tolerance=0.1)
    assert {"lora", "prefill", "decode"} <= {name.split("_")[0] for name in patch.calls}
    assert not patch.fallbacks
    assert_passes_ruff(Path("generated"))


def test_a_quantized_mixtures_folder_loads_it(tiny_model, kgen, vendored, tmp_path, device):
    checkpoints = pytest.importorskip("checkpoints")
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1}
    plain = tiny_model("mixtral", torch.float16, **sizes).cpu()
    folder, twin = checkpoints.write(plain, tmp_path, *checkpoints.fp8(), checkpoints.is_projection)
    assert kgen("init", "--model", folder).exit_code == kgen("render").exit_code == 0
    ids, model = torch.tensor([[5, 9]], device=device), vendored().load(folder, patched=False)
    patch = vendored().patch(model, strict=True)
    with torch.no_grad():
        expected = type(plain).from_pretrained(twin).to(device)(ids).logits
        torch.testing.assert_close(model(ids).logits, expected, rtol=1e-2, atol=1e-2)
    assert "generate" in patch.swapped and any("moe" in name for name in patch.calls)


def test_a_protein_models_folder_has_no_language_model(kgen, vendored, device):
    module = pytest.importorskip("boltz.model.layers.transition").Transition(128, 512).to(device)
    assert kgen("init", "--model", "boltz1").exit_code == kgen("render").exit_code == 0
    assert vendored().patch(module).swapped[""].startswith("transition")
    assert not {"engine", "mixers", "layer.py"} & {
        p.name for p in Path("generated/model").iterdir()
    }


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"quantization_config": {"quant_method": "awq"}}, "is quantized"),
        ({"attention_bias": True}, "k_proj.bias is missing"),
        ({"num_hidden_layers": 1}, "layers.1.* is unexpected"),
    ],
)
def test_a_plain_folder_refuses_what_does_not_fit(keys, words, tiny_model, kgen, vendored):
    tiny_model().save_pretrained("model")
    assert kgen("init", "--model", "model").exit_code == kgen("render").exit_code == 0
    config = Path("model/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | keys))
    with pytest.raises(ValueError, match=words):
        vendored().load("model")


def test_its_files_are_checked_kept_and_pruned_like_any_other(project, kgen):
    layer = Path("generated/model/layer.py")
    assert kgen("render", "--check").exit_code == 0
    edit(layer, "import torch\n", "import torch  # mine\n")
    assert "changed: generated/model/layer.py" in kgen("render", "--check").stdout
    kgen("render")
    (kept,) = layer.parent.glob("layer.py.*.orig")
    assert "# mine" in kept.read_text() and "# mine" not in layer.read_text()

    Path("generated/model/mine.py").write_text("")
    edit(Path("kgen.toml"), "patcher = true", "patcher = false")
    kgen("render", "--prune")
    assert [path.name for path in layer.parent.rglob("*.py")] == ["mine.py"]


def test_it_hides_no_kernel(kgen):
    entry = '[[kernel]]\nfamily = "rmsnorm"\nhidden_size = 8\nname = "model"\n'
    Path("kgen.toml").write_text(f"patcher = true\n{entry}")
    assert_refused(kgen("render"), "patcher", "would hide")
