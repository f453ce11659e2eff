"""A function or attribute that someone replaced is obeyed, whether before `patch` or after it."""

import copy
import functools
import sys

import pytest
import torch
import torch.nn.functional as F
from architectures import context

import kgen as library
from kgen.patcher.hf.generation.binding import BoundModel

transformers = pytest.importorskip("transformers")

SMALL = {"num_hidden_layers": 1, "intermediate_size": 32}
LOSSES, MOE = "transformers.loss.loss_utils", "transformers.integrations.moe"
LLAMA = "transformers.models.llama.modeling_llama"
either_order = pytest.mark.parametrize("first", [True, False], ids=["before", "after"])


def skewed(function):
    """It passes for the function, as far as a wrapper can."""
    return functools.wraps(function)(lambda *given, **named: function(*given, **named) * 0.5)


def skew(owner, name):
    def replace(monkeypatch, model):
        found = sys.modules[owner] if isinstance(owner, str) else owner
        monkeypatch.setattr(found, name, skewed(getattr(found, name)))

    return replace


def outcome(model, training):
    ids = torch.tensor([[5, 9, 2]], device=model.device)
    with torch.set_grad_enabled(training):
        output = model.train(training)(ids, labels=ids)
    return output.loss if training else output.logits


@pytest.fixture
def obeys(tiny_model, monkeypatch):
    """Returns every reason that the patch gives."""

    def check(replace, first, model_type="llama", training=False, **options):
        model = tiny_model(model_type, **SMALL | options)
        plain, unchanged = copy.deepcopy(model), outcome(model, training)
        patch = None if first else library.patch(model, training=training)
        replace(monkeypatch, plain)
        expected = outcome(plain, training)
        monkeypatch.undo()
        replace(monkeypatch, model)
        patch = patch or library.patch(model, training=training)
        assert not torch.allclose(expected, unchanged, rtol=1e-3, atol=1e-3)
        torch.testing.assert_close(outcome(model, training), expected, rtol=1e-4, atol=1e-4)
        return "; ".join([*patch.left.values(), *patch.fallbacks])

    return check


@either_order
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (F, "silu"),
        (torch._C._nn, "silu"),
        (F, "linear"),
        (torch, "rsqrt"),
        (torch.Tensor, "pow"),
        (LLAMA, "rotate_half"),
    ],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_a_function_whose_work_a_kernel_does(owner, name, training, first, obeys):
    assert f"{name} was replaced" in obeys(skew(owner, name), first, training=training)


@either_order
def test_one_of_torchs_functions_in_the_place_of_another(first, obeys):
    assert "silu was replaced" in obeys(
        lambda patcher, _: patcher.setattr(F, "silu", F.relu), first
    )


@either_order
@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_the_function_of_one_of_torchs_norms(name, first, monkeypatch, device, no_gradients):
    kind = {"layer_norm": torch.nn.LayerNorm, "rms_norm": torch.nn.RMSNorm}[name]
    norm, x = kind(16, eps=1e-5, device=device), torch.randn(2, 16, device=device)
    expected = norm(x) * 0.5
    assert first or library.patch(norm).swapped
    skew(F, name)(monkeypatch, norm)
    assert not (first and library.patch(norm).swapped)
    torch.testing.assert_close(norm(x), expected)


@either_order
@pytest.mark.parametrize(
    ("owner", "name"),
    [(LOSSES, "fixed_cross_entropy"), (F, "cross_entropy"), (torch.nn.Linear, "forward")],
)
def test_a_step_of_the_loss(owner, name, first, obeys):
    assert f"{name} was replaced" in obeys(skew(owner, name), first, training=True)


@either_order
@pytest.mark.parametrize("where", ["model", "mapping"])
def test_the_loss_function(where, first, obeys):
    def replace(monkeypatch, model):
        if where == "model":
            model.loss_function = skewed(model.loss_function)
        else:
            mapping = sys.modules[LOSSES].LOSS_MAPPING
            monkeypatch.setitem(mapping, "ForCausalLM", skewed(model.loss_function))

    assert "a loss function of its own" in obeys(replace, first, training=True)


@either_order
@pytest.mark.parametrize("training", [False, True])
def test_the_function_within_an_activation(training, first, obeys):
    def replace(_, model):
        model.model.layers[0].mlp.act_fn.act = torch.cos

    assert "act" in obeys(replace, first, "gemma2", training)


@either_order
def test_the_function_of_the_experts(first, obeys):
    def replace(monkeypatch, model):
        registry = sys.modules[MOE].ALL_EXPERTS_FUNCTIONS
        monkeypatch.setitem(registry._global_mapping, "batched_mm", skewed(registry["batched_mm"]))

    reasons = obeys(replace, first, "mixtral", experts_implementation="batched_mm")
    assert "batched_mm function was replaced" in reasons


@either_order
def test_the_routers_top_k(first, obeys):
    def replace(monkeypatch, _):
        monkeypatch.setattr(torch, "topk", functools.partial(torch.topk, largest=False))

    assert "topk was replaced" in obeys(replace, first, "mixtral")


@either_order
@pytest.mark.parametrize("training", [False, True])
def test_a_layer_calls_the_attention_function_and_keeps_its_kernels(training, first, obeys):
    def replace(monkeypatch, _):
        eager = sys.modules[LLAMA].eager_attention_forward
        monkeypatch.setattr(
            f"{LLAMA}.eager_attention_forward",
            lambda module, q, k, v, *given, **named: eager(module, q, k, -v, *given, **named),
        )

    assert "replaced" not in obeys(replace, first, training=training, attn_implementation="eager")


@pytest.mark.parametrize("owner", ["Cache", "DynamicLayer"])
def test_the_update_of_the_cache_gets_all_its_arguments(owner, tiny_model, monkeypatch):
    kind, model, seen = getattr(transformers.cache_utils, owner), tiny_model(**SMALL), []
    stock = kind.update

    @functools.wraps(stock)
    def update(self, keys, values, *given, **named):
        seen.append((given, sorted(named)))
        return stock(self, keys, -values, *given, **named)

    monkeypatch.setattr(kind, "update", update)
    expected = outcome(model, training=False)
    library.patch(model)
    torch.testing.assert_close(outcome(model, training=False), expected, rtol=1e-4, atol=1e-4)
    assert seen[1:] == seen[:1]


@either_order
def test_generate_obeys_is_causal(first, tiny_model, device):
    model, ids = tiny_model(intermediate_size=32), torch.tensor([[5, 9, 2]], device=device)
    options = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
    plain, patch = copy.deepcopy(model), None if first else library.patch(model)
    for layer in (*model.model.layers, *plain.model.layers):
        layer.self_attn.is_causal = False
    patch = patch or library.patch(model)
    got, expected = (each.generate(ids, **options).logits for each in (model, plain))
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)
    assert patch.fallbacks.total() == 1 and any("rope" in name for name in patch.calls)


@pytest.mark.parametrize(("name", "value"), [("num_key_value_groups", 1), ("sliding_window", 2)])
def test_the_loop_declines_an_attention_that_left_its_config(name, value, tiny_model, no_gradients):
    model = tiny_model("qwen3", **SMALL)
    model.config._attn_implementation = "flash_attention_2"
    bound = BoundModel(model, context())
    assert not isinstance(bound.inspect(model), str)
    setattr(model.model.layers[0].self_attn, name, value)
    assert bound.inspect(model) == f"{name} was changed"


def test_a_compiled_module_notices_too(tiny_model, monkeypatch, device, no_gradients):
    mlp, x = tiny_model(**SMALL).model.layers[0].mlp, torch.randn(2, 64, device=device)
    expected = mlp(x)
    library.patch(mlp)
    torch.compiler.reset()
    compiled = torch.compile(mlp, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(x), expected, rtol=1e-4, atol=1e-4)
    monkeypatch.setattr(F, "silu", lambda x: x * x.sigmoid() * 0.5)
    torch.testing.assert_close(compiled(x), expected * 0.5, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("model_type", ["gemma2", "mixtral"])
def test_the_guard_of_other_layers_compiles_and_is_copied(model_type, tiny_model):
    model = tiny_model(model_type, **SMALL, use_cache=False)
    expected = outcome(model, training=False)
    patch = library.patch(model, strict=True)
    twin = copy.deepcopy(model)
    torch.compiler.reset()
    twin.model.layers[0].compile(fullgraph=True, backend="eager")
    torch.testing.assert_close(outcome(twin, training=False), expected, rtol=1e-4, atol=1e-4)
    assert any("rope" in name for name in patch.calls)


@either_order
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", ["layer_norm", "silu"])
def test_a_pair_module(name, training, first, monkeypatch, device):
    module = pytest.importorskip("boltz.model.layers.transition").Transition(16, 32).to(device)
    for weight in module.parameters():
        weight.data.normal_()
    plain, x = copy.deepcopy(module), torch.randn(1, 3, 3, 16, device=device)
    assert first or library.patch(module, training=training).swapped
    skew(F, name)(monkeypatch, module)
    if first:
        library.patch(module, training=training)
    with torch.set_grad_enabled(training):
        torch.testing.assert_close(module(x), plain(x), rtol=1e-3, atol=1e-3)
