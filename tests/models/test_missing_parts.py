"""What `init` and `print(patch)` say of a model that no architecture describes."""

import gc
import re
from pathlib import Path

import pytest
import torch
from support import ROOT

import kgen as library

PAGE = (ROOT / "docs/own-architectures.md").read_text()


def missing(report):
    """The lines under the section's heading."""
    section = str(report).partition("docs/own-architectures.md")[2]
    return re.findall(r"^  (.*)", section, re.MULTILINE)


def test_both_name_the_classes_as_the_docs_show(tiny_model, kgen):
    model = tiny_model("gemma", num_hidden_layers=1)
    (shown,) = re.findall(r"```\n(no part stands for.*?)\n```", PAGE, re.DOTALL)
    model.config.save_pretrained("model")
    assert shown in kgen("init", "--model", "model").stdout
    patch, state = library.patch(model), torch.get_rng_state()
    assert str(patch).endswith(shown)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_class_that_computes_something_else_gets_no_hint(tiny_model):
    model = tiny_model("cohere", num_hidden_layers=1)
    lines = missing(library.patch(model))
    assert "model.layers.*.input_layernorm: CohereLayerNorm" in lines
    assert "model.layers.*.mlp: CohereMLP; try the part of LlamaMLP" in lines
    assert "model.layers.*: CohereDecoderLayer" in lines


def test_a_router_and_its_experts_are_tried_with_their_mixture(tiny_model):
    sizes = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    model = tiny_model("dots1", num_hidden_layers=1, n_shared_experts=1, **sizes)
    hints = [line.partition(": ")[2] for line in missing(library.patch(model)) if ".mlp" in line]
    for name in ("MoE", "TopkRouter", "Experts"):
        assert f"Dots1{name}; try the part of DeepseekV3{name}" in hints


def test_only_what_is_missing_is_named(tiny_model):
    model = tiny_model(num_hidden_layers=1)
    with library.patch(model) as patch:
        assert not patch.missing
    model.__class__ = type("Subclass", (type(model),), {})
    assert missing(library.patch(model)) == ["the model: Subclass"]


def test_the_report_outlives_its_model(tiny_model):
    patch = library.patch(tiny_model("gemma", num_hidden_layers=1))
    gc.collect()
    assert "model.layers.*.mlp: GemmaMLP" in missing(patch)


def test_a_vendored_folder_names_them_without_hints(tiny_model, kgen, vendored):
    model = tiny_model("gemma", num_hidden_layers=1)
    model.config.save_pretrained("model")
    assert kgen("init", "--model", "model").exit_code == kgen("render").exit_code == 0
    assert "model.layers.*.mlp: GemmaMLP" in missing(vendored().patch(model))
    assert not Path("generated/model/hf/fitting.py").exists()


@pytest.mark.parametrize(
    ("model_type", "line"),
    [
        ("gpt2", "transformer.h.*.attn: GPT2Attention"),
        ("mamba", "backbone.layers.*.mixer: MambaMixer"),
        ("modernbert-decoder", "model.layers.*: ModernBertDecoderLayer"),
        ("llava", "the model: LlavaForConditionalGeneration"),
    ],
)
def test_init_finds_the_layers_wherever_they_are(model_type, line, kgen):
    pytest.importorskip("transformers")
    Path("config.json").write_text(f'{{"model_type": "{model_type}"}}')
    assert line in missing(kgen("init", "--model", "config.json").stdout)
