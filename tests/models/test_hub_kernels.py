"""A model into which transformers has put kernels from the hub. Only their download is replaced."""

import copy

import pytest
import torch
from torch import nn

import kgen as library

transformers, kernels = pytest.importorskip("transformers"), pytest.importorskip("kernels")
hub = transformers.integrations.hub_kernels
LLAMA = transformers.models.llama.modeling_llama

pytestmark = [
    pytest.mark.skipif(not hub.is_kernels_available(), reason="needs another release of kernels"),
    pytest.mark.usefixtures("no_gradients"),
]


def layer(function):
    return type("Layer", (nn.Module,), {"forward": function, "can_torch_compile": True})


def norm(self, hidden_states):
    return LLAMA.LlamaRMSNorm.forward(self, hidden_states)


def rope(self, q, k, cos, sin, unsqueeze_dim=1):
    assert q.dtype == torch.float32  # as a real one, it cannot take a probe's tensors
    return [x * cos[:, None] + LLAMA.rotate_half(x) * sin[:, None] for x in (q, k)]


def skewed_norm(self, hidden_states):
    return norm(self, hidden_states) * 0.5


def skewed_rope(self, q, k, cos, sin, unsqueeze_dim=1):
    return rope(self, q, k, sin, cos)


@pytest.fixture
def mapping(monkeypatch, device, tmp_path):
    def build(**functions):
        found = {}
        for name, function in functions.items():
            repository = kernels.LayerRepository(
                f"tests/{tmp_path.name}", layer_name=name, version=1
            )
            repository.load = lambda function=function: layer(function)
            found[name] = {device: repository}
        return found

    with kernels.use_kernel_mapping({}, inherit_mapping=False):
        monkeypatch.setattr(hub, "get_kernel_mapping_transformers", dict)
        yield build


def logits(model):
    return model(torch.tensor([[5, 9, 2]], device=model.device), use_cache=False).logits


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("first", [True, False], ids=["before", "after"])
def test_transformers_own_choice_gives_way(first, training, mapping, tiny_model, monkeypatch):
    defaults = mapping(RMSNorm=norm, rotary_pos_emb=rope)
    monkeypatch.setattr(hub, "get_kernel_mapping_transformers", lambda: defaults)
    model = tiny_model(num_hidden_layers=1)
    expected = logits(model)
    if first:
        model.set_use_kernels(True)
    patch = library.patch(model, training=training, strict=True)
    model.set_use_kernels(True)
    for mode in (True, False):
        patch.calls.clear()
        torch.testing.assert_close(logits(model.train(mode)), expected, rtol=1e-4, atol=1e-4)
        assert patch.calls.total() == 7 - training and "generate" in patch.swapped
    patch.undo()
    assert model.model.norm.forward.__func__ is norm


def test_the_guard_compiles_beside_them(mapping, tiny_model, monkeypatch):
    defaults = mapping(SiLU=lambda self, input: input * input.sigmoid(), rotary_pos_emb=rope)
    monkeypatch.setattr(hub, "get_kernel_mapping_transformers", lambda: defaults)
    model = tiny_model(num_hidden_layers=1)
    model.set_use_kernels(True)
    assert "forward" in vars(model.model.layers[0].mlp.act_fn)
    expected = logits(model)
    library.patch(model, strict=True)
    torch.compiler.reset()
    model.model.layers[0].compile(fullgraph=True, backend="eager")
    torch.testing.assert_close(logits(model), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("chosen", [{"RMSNorm": skewed_norm}, {"rotary_pos_emb": skewed_rope}])
@pytest.mark.parametrize("first", [True, False], ids=["before", "after"])
def test_the_users_own_choice_runs(first, chosen, mapping, tiny_model, device):
    model = tiny_model(num_hidden_layers=1)
    plain, unchanged = copy.deepcopy(model), logits(model)
    assert first or library.patch(model).swapped
    kernels.register_kernel_mapping(mapping(**chosen))
    for each in (model, plain):
        each.set_use_kernels(True)
    assert not first or library.patch(model).swapped
    assert not torch.allclose(logits(plain), unchanged, atol=1e-3)
    torch.testing.assert_close(logits(model), logits(plain), rtol=1e-4, atol=1e-4)
