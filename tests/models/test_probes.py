"""A transformers whose math has changed: its source is edited, and loaded under its own name."""

import copy
import importlib.util
import sys
import warnings
from pathlib import Path

import pytest
import torch
from architectures import CAUSAL, context

import kgen as library
from kgen.patcher import probes
from kgen.patcher.layer import Layer

transformers = pytest.importorskip("transformers")

SMALL = {"num_hidden_layers": 2, "intermediate_size": 32}
NORM = "hidden_states = hidden_states * torch.rsqrt(variance + self.variance_epsilon)"
GATING, HEAD = "self.act_fn(self.gate_proj(x)) *", "logits = self.lm_head("
LAST_ADD = "hidden_states = self.mlp(hidden_states)"
# The class that must be named, the text, and what it becomes.
DENSE_EDITS = {
    "eps outside the root": ("RMSNorm", NORM, "hidden_states /= variance.sqrt() + 1e-4"),
    "a centred norm": ("RMSNorm", NORM, f"{NORM} - hidden_states.mean(-1, keepdim=True)"),
    "a clamped gate": ("MLP", GATING, "self.act_fn(self.gate_proj(x).clamp(max=7)) *"),
    "rope turns back": ("Attention", "torch.cat((-x2, x1)", "torch.cat((x2, -x1)"),
    "a scale by depth": ("Attention", "=self.scaling,", "=self.scaling / (self.layer_idx + 1),"),
    "a new option": ("Attention", "=self.scaling,", "=self.scaling, is_causal=False,"),
    "a scaled branch": ("DecoderLayer", LAST_ADD, f"{LAST_ADD} * 0.99"),
}
SPARSE_EDITS = {
    "no renormalizing": ("SparseMoeBlock", "router_top_value /= ", "router_top_value.sum(), "),
    "a clamped expert": (
        "Experts",
        "self.act_fn(gate) * up",
        "self.act_fn(gate) * up.clamp(-7, 7)",
    ),
}


@pytest.fixture
def edited(tiny_model, monkeypatch, tmp_path):
    def build(model_type, old, new):
        model = tiny_model(model_type, **SMALL)
        name = type(model).__module__
        text = Path(sys.modules[name].__file__).read_text()
        assert old in text
        path = tmp_path / "models" / model_type / f"modeling_{model_type}.py"
        path.parent.mkdir(parents=True)
        path.write_text(text.replace(old, new))
        spec = importlib.util.spec_from_file_location(name, path)
        monkeypatch.setitem(sys.modules, name, modeling := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(modeling)
        other = getattr(modeling, type(model).__name__)(model.config)
        other.load_state_dict(model.state_dict())
        return other.to(model.device).eval()

    return build


def assert_left_alone(model, culprit, training):
    ids = torch.tensor([[5, 9, 2]], device=model.device)
    with torch.no_grad():
        expected = model.train(training)(ids, labels=ids)
        patch = library.patch(model, training=training)
        got = model(ids, labels=ids)
    for name in ["loss"] if training else ["loss", "logits"]:
        torch.testing.assert_close(got[name], expected[name], rtol=1e-4, atol=1e-4)
    assert any(f"{culprit} does not compute" in reason for reason in patch.left.values()), patch
    return patch


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("edit", DENSE_EDITS)
def test_a_changed_part_is_left(edit, training, edited):
    culprit, old, new = DENSE_EDITS[edit]
    patch = assert_left_alone(edited("llama", old, new), f"Llama{culprit}", training)
    assert "generate" in patch.left and patch.calls


@pytest.mark.parametrize("edit", SPARSE_EDITS)
def test_changed_experts_are_left(edit, edited):
    culprit, old, new = SPARSE_EDITS[edit]
    model = edited("mixtral", old, new)
    model.config._experts_implementation = "eager"
    assert_left_alone(model, f"Mixtral{culprit}", training=False)


def test_a_new_weight_shows_though_it_starts_neutral(edited):
    model = edited("llama", LAST_ADD, f"{LAST_ADD} * self.gain")
    for layer in model.model.layers:
        layer.gain = torch.nn.Parameter(torch.ones(1, device=model.device))
    assert_left_alone(model, "LlamaDecoderLayer", training=False)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (HEAD, f"logits = 0.99 * {HEAD.removeprefix('logits = ')}"),
        (
            "loss = self.loss_function(",
            "loss = 1e-3 * logits.square().mean() + self.loss_function(",
        ),
    ],
    ids=["scaled logits", "a further term"],
)
def test_a_changed_loss_is_left(old, new, edited):
    assert_left_alone(edited("llama", old, new), "LlamaForCausalLM", training=True)


def test_other_text_for_the_same_math_is_swapped(edited):
    model = edited("llama", NORM, "hidden_states /= (variance + self.variance_epsilon).sqrt()")
    assert list(library.patch(model).left) == ["model.embed_tokens"]


@pytest.mark.parametrize("training", [False, True])
def test_neither_the_weights_nor_the_callers_settings_sway_a_probe(training, tiny_model, device):
    model = tiny_model("qwen3", torch.float16, **SMALL)
    for weight in model.parameters():
        weight.data.fill_(torch.nan)
    with torch.device("meta"), torch.autocast(device), torch.inference_mode():
        patch = library.patch(model, training=training)
    assert list(patch.left) == ["model.embed_tokens"]


@pytest.mark.parametrize("training", [False, True])
def test_nobody_notices_a_probe(training, tiny_model):
    model, seen = tiny_model("qwen3", **SMALL), []
    for module in model.modules():
        module.register_forward_pre_hook(lambda *_: seen.append("own"))
    before = (
        torch.get_rng_state(),
        copy.deepcopy(model.config),
        {*transformers.AttentionInterface()},
    )
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: seen.append("global")):
        patch = library.patch(model, training=training)
    assert not seen and not patch.calls and "model.norm" in patch.swapped
    assert torch.equal(torch.get_rng_state(), before[0]) and not model.training
    assert (model.config, {*transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS}) == before[1:]


def test_a_probe_changes_nothing_that_another_thread_sees(tiny_model, monkeypatch):
    """The loop's own runs in the first call of `generate`, which a server makes on any thread."""

    def shared_state():
        hooks = torch.nn.modules.module._global_forward_pre_hooks
        return id(hooks), id(warnings.filters), torch.get_rng_state().tolist()

    model, seen, draw = tiny_model(**SMALL), [], probes.random
    monkeypatch.setattr(probes, "random", lambda *s: seen.append(shared_state()) or draw(*s))
    before = shared_state()
    library.patch(model)
    count = len(seen)
    model.generate(torch.tensor([[5]], device=model.device), max_new_tokens=1)
    assert 0 < count < len(seen) and all(each == before for each in seen)


def test_no_global_hook_sees_the_probe_of_a_pair_module(device):
    module, seen = pytest.importorskip("boltz.model.layers.transition").Transition(16, 32), []
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: seen.append("global")):
        assert library.patch(module.to(device)).swapped and not seen


@pytest.mark.parametrize("model_type", CAUSAL)
def test_a_layer_of_full_size_passes_without_its_weights(model_type):
    config, checker = transformers.AutoConfig.for_model(model_type), context()
    config.head_dim = getattr(config, "head_dim", None) or 128
    with torch.device("meta"):
        layer = transformers.AutoModel.from_config(config).layers[-1]
    (binder := checker.binder(layer)).bind(Layer)
    checker.watch(layer, binder.binding)
    assert len(checker._mismatches) >= 5 and set(checker._mismatches.values()) == {None}


def test_more_layers_take_no_more_probes(tiny_model, monkeypatch):
    runs, run = [], probes.mismatch
    monkeypatch.setattr(probes, "mismatch", lambda probe: runs.append(probe) or run(probe))
    library.patch(tiny_model(**SMALL))
    count = len(runs)
    library.patch(tiny_model(**SMALL | {"num_hidden_layers": 6}))
    assert len(runs) == 2 * count > 0
