"""Each layer binds on its own, so layers may differ."""

import copy

import pytest
import torch
from generating import assert_generates_alike, step_count

import kgen


@pytest.fixture
def ids(device):
    return torch.tensor([[5, 9, 2]], device=device)


def test_layers_of_other_sizes_share_one_loop(tiny_model, ids):
    model = tiny_model("qwen3")
    sizes = {"num_attention_heads": 3, "num_key_value_heads": 1, "intermediate_size": 32}
    other = tiny_model("qwen3", rms_norm_eps=0.1, **sizes).model.layers[1]
    other.self_attn.config = model.config
    model.model.layers[1] = other
    plain, patch = copy.deepcopy(model), kgen.patch(model, strict=True)
    assert_generates_alike(model, plain, input_ids=ids, max_new_tokens=2)
    assert step_count(patch) == 1 and len([n for n in patch.calls if "decode" in n]) == 2


@pytest.mark.parametrize(
    ("path", "words"),
    [("mlp.extra", "no part stands for its mlp.extra"), ("mlp", "mlp is a Identity")],
)
def test_a_module_without_a_part_is_named(path, words, tiny_model):
    model = tiny_model(num_hidden_layers=1)
    model.model.layers[0].set_submodule(path, torch.nn.Identity())
    patch = kgen.patch(model)
    assert words in patch.left["generate"]


@pytest.mark.parametrize("training", [False, True])
def test_dropout_within_a_module_is_kept(training, tiny_model, ids):
    model = tiny_model("seed_oss", num_hidden_layers=1, residual_dropout=0.5).train()

    def logits():
        torch.manual_seed(1)
        with torch.set_grad_enabled(training):
            return model(ids).logits

    expected, patch = logits(), kgen.patch(model, training=training)
    torch.testing.assert_close(logits(), expected, rtol=1e-4, atol=1e-4)
    assert "dropout is on" in patch.fallbacks
