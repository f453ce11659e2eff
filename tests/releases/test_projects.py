"""What each release wrote into a project opens whole, and `kgen render` upgrades it."""

import os
import subprocess
import sys
from pathlib import Path

import torch

import kgen as library
from kgen.codegen import tunings
from kgen.codegen.render import render_all
from kgen.specs import header, manifest


def test_its_generated_files_say_what_its_manifest_does(release):
    specs = manifest.load(release / "pyproject.toml").specs
    found = {path.name: header.read(path) for path in release.glob("generated/*.py")}
    assert found and found == {spec.file_name: spec for spec in specs}


def test_its_tunings_apply_to_its_manifests(release):
    stored = {}
    for path in release.glob("kgen/tuned/*/*.json"):
        stored |= tunings.read(path)
    paths = release.glob("docs/benchmarks/*.toml")
    specs = [spec for path in paths for spec in manifest.load(path).specs]
    assert stored and specs
    assert "not used" not in "\n".join(render_all(specs, stored).warnings)


def test_its_vendored_folder_patches_a_model_and_is_upgraded(release, kgen, model, run):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(release), *sys.path])}
    for words in (["init", "--model", "model"], ["render"]):
        subprocess.run([sys.executable, "-m", "kgen", *words], env=environment, check=True)
    assert kgen("render", "--check").exit_code == 1

    ids = torch.tensor([[5, 9, 2]], device=model.device)
    with torch.no_grad():
        expected = model(ids).logits
        with library.patch(model, "generated") as patch:
            torch.testing.assert_close(model(ids).logits, expected, rtol=1e-3, atol=1e-3)
    assert any("rmsnorm" in name for name in patch.calls), str(patch)

    # Only a file without a checksum may hold someone's edits, so only that is kept.
    unsealed = [path for path in Path("generated").rglob("*.py") if header.doubt(path.read_text())]
    assert kgen("render", "--prune").exit_code == kgen("render", "--check").exit_code == 0
    assert len(list(Path("generated").rglob("*.orig"))) == len(unsealed)
    if manifest.load().patcher:  # it still has all that it had, and generates without kgen
        program = (
            "from generated.model import load, patch\n"
            "swapped = patch(load('model', patched=False)).swapped\n"
            "assert {'generate', 'model.layers.0.mlp', 'lm_head'} < swapped.keys(), swapped"
        )
        run(program)
