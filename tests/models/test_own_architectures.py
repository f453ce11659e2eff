"""The tutorials of docs/own-architectures.md, as they are written there."""

import copy
import re
from pathlib import Path

import pytest
import torch
from generating import assert_generates_alike, step_count
from support import ROOT, assert_passes_ruff, assert_refused, edit

import kgen as library
from kgen.workspace import project

PAGE = (ROOT / "docs/own-architectures.md").read_text()
pytestmark = pytest.mark.usefixtures("no_gradients")


def write_from_the_page(name):
    path = Path("kgen_architectures", f"{name}.py")
    path.parent.mkdir(exist_ok=True)
    path.write_text(re.search(rf"```python\n# {path}\n(.*?)```", PAGE, re.DOTALL)[1])
    return path


@pytest.fixture
def relu2(kgen):
    kgen("new", "relu2")
    for path, old, new in re.findall(r"^--- (.*)\n-(.*)\n\+(.*)", PAGE, re.MULTILINE):
        edit(Path(path), old, new)
    Path("kgen.toml").unlink()


@pytest.fixture
def ids(device):
    return torch.tensor([[5, 9, 2]], device=device)


def render_for(model, kgen):
    model.config.save_pretrained("model")
    result = kgen("init", "--model", "model")
    assert result.exit_code == kgen("render").exit_code == 0, result.output
    return result.stdout


def assert_takes_the_loop(model, patch, ids):
    plain = copy.deepcopy(model)
    with patch(model, strict=True) as done:
        assert_generates_alike(model, plain, input_ids=ids, max_new_tokens=2)
    assert step_count(done, layers=1) == 1
    return done


def test_an_architecture(tiny_model, kgen, vendored, ids):
    model = tiny_model("gemma", num_hidden_layers=1)
    with library.patch(model) as patch:
        assert patch.left["generate"] == "no architecture describes GemmaForCausalLM"
    write_from_the_page("gemma")
    assert_takes_the_loop(model, library.patch, ids)
    assert "left" not in render_for(model, kgen)
    assert_takes_the_loop(model, vendored().patch, ids)
    assert_passes_ruff(Path("generated"))


def test_a_wrong_description_is_named_and_not_used(tiny_model, kgen, ids):
    model = tiny_model("gemma", num_hidden_layers=1)
    edit(write_from_the_page("gemma"), "weight_offset=1, ", "")
    (message,) = re.findall("^GemmaRMSNorm does not.*", PAGE, re.MULTILINE)
    assert message in render_for(model, kgen)
    plain, patch = copy.deepcopy(model), library.patch(model)
    assert_generates_alike(model, plain, input_ids=ids, max_new_tokens=1)
    assert message in str(patch)


def test_a_part_with_a_kernel_of_its_own(relu2, tiny_model, kgen, vendored, ids, assert_verifies):
    model = tiny_model("arcee", num_hidden_layers=1)
    write_from_the_page("arcee")
    assert_takes_the_loop(model, library.patch, ids)
    render_for(model, kgen)
    assert assert_takes_the_loop(model, vendored().patch, ids).calls["relu2_w160_fp32"] == 2
    assert_verifies(*project.select_on_disk(Path("kgen.toml"), ["relu2_w160_fp32"]))


def test_a_kernel_for_any_module(relu2, tiny_model, kgen, vendored, ids):
    model = tiny_model("nemotron", num_hidden_layers=1)
    edit(write_from_the_page("relu2"), "9216", "160")
    render_for(model, kgen)
    expected, activation = model(ids).logits, model.model.layers[0].mlp.act_fn
    for patch in (library.patch, vendored().patch):
        with patch(model) as done:
            torch.testing.assert_close(model(ids).logits, expected, rtol=1e-4, atol=1e-4)
            assert done.calls["relu2_w160_fp32"] == 1 and not done.fallbacks
            assert activation(ids - 5.0).tolist() == [[0, 16, 0]]
            assert "refuses its arguments" in str(done)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("Layer()", "Layer(", ["gemma.py", "SyntaxError"]),
        ("Attention()", "Attention(window=4)", ["gemma.py:12", "window"]),
        ("PARTS =", "parts =", ["gemma.py", "needs PARTS"]),
        ("Layer()", "Layer", ["gemma.py", "needs PARTS"]),
        ("MODULE =", "module =", ["gemma.py", "needs MODULE"]),
    ],
)
def test_a_faulty_file_is_named(old, new, words, tiny_model, kgen):
    edit(write_from_the_page("gemma"), old, new)
    tiny_model("gemma", num_hidden_layers=1).config.save_pretrained("model")
    assert_refused(kgen("init", "--model", "model"), *words)


def test_an_attribute_that_the_module_lacks_is_named(tiny_model, kgen):
    edit(write_from_the_page("gemma"), '"eps"', '"epsilon"')
    patch = library.patch(tiny_model("gemma", num_hidden_layers=1))
    assert "GemmaRMSNorm" in patch.left["generate"] and "epsilon" in patch.left["generate"]


@pytest.mark.parametrize(
    ("text", "names", "words"),
    [
        ("import os, kgen.kit", '["own"]', ["own.py:1", "has no kgen"]),
        ("from kgen.kit import fields", '["own"]', ["own.py:1", "has no kgen"]),
        ("", '["lama"]', ["unknown architecture 'lama'", "llama"]),
    ],
)
def test_what_cannot_be_vendored_is_named(text, names, words, kgen):
    Path("kgen_architectures").mkdir()
    Path("kgen_architectures/own.py").write_text(text)
    Path("kgen.toml").write_text(f"patcher = true\narchitectures = {names}")
    assert_refused(kgen("render"), *words)
