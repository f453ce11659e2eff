"""`kgen.patch` and `kgen init` on transformers' mixtures of experts."""

import copy
import json
from pathlib import Path

import pytest
import torch
from architectures import SPARSE
from support import assert_refused

import kgen as library
from kgen.patcher.quantized import layout
from kgen.patcher.quantized.experts import PackedExperts
from kgen.patcher.quantized.modules import PackedWeight
from kgen.patcher.quantized.scheme import Scheme
from kgen.specs import manifest

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.usefixtures("no_gradients")


def forward(model, **options):
    return model(torch.tensor([[5, 9, 2], [7, 1, 3]], device=model.device), **options)


def assert_close(got, expected, bound=1e-4):
    torch.testing.assert_close(got, expected, rtol=bound, atol=bound)


def expert_calls(patch):
    return sum(count for name, count in patch.calls.items() if name.startswith("moe"))


@pytest.mark.parametrize(
    ("model_type", "options", "sparse_layers"),
    [
        ("mixtral", {}, 2),
        ("olmoe", {}, 2),
        ("qwen2_moe", {"qkv_bias": False}, 2),
        ("qwen3_moe", {"decoder_sparse_step": 2, "norm_topk_prob": True}, 1),
    ],
)
def test_the_manifest_from_init_is_just_what_patch_needs(
    model_type, options, sparse_layers, tiny_model, kgen
):
    model = tiny_model(model_type, **options)
    expected = forward(model).logits
    model.config.save_pretrained("model")
    assert kgen("init", "--model", "model", "--fallbacks").exit_code == 0
    assert kgen("render").exit_code == 0

    patch = library.patch(model, "generated")
    assert list(patch.left) == ["model.embed_tokens"]
    assert_close(forward(model).logits, expected)
    assert expert_calls(patch) == sparse_layers and not patch.fallbacks

    # With a hook, a layer goes module by module.
    for layer in model.model.layers:
        layer.self_attn.o_proj.register_forward_hook(lambda *_: None)
    assert_close(forward(model).logits, expected)
    assert expert_calls(patch) == 2 * sparse_layers
    used = {*patch.calls, *patch.swapped["generate"].split(", ")}
    assert used == {path.stem for path in Path("generated").glob("*.py")}


@pytest.mark.parametrize("model_type", SPARSE)
def test_missing_keys_give_the_experts_that_transformers_builds(model_type, kgen):
    with torch.device("meta"):
        theirs = transformers.AutoConfig.for_model(model_type, num_hidden_layers=1)
        mlp = transformers.AutoModel.from_config(theirs).layers[0].mlp
    Path("config.json").write_text(json.dumps({"model_type": model_type, "num_hidden_layers": 1}))
    kgen("init", "--model", ".")
    (ours,) = (spec.parameters for spec in manifest.load().specs if spec.family.name == "moe")
    assert (ours.experts, ours.hidden_size, ours.intermediate_size) == mlp.experts.down_proj.shape
    assert (ours.top_k, ours.renormalize) == (mlp.gate.top_k, model_type == "mixtral")
    assert ours.shared_expert == hasattr(mlp, "shared_expert")


@pytest.mark.parametrize(
    ("keys", "options", "word"),
    [
        ({}, ["--tp", 2], "--tp"),
        ({"num_experts": 4}, [], "top_k"),
        ({"num_experts": "many"}, [], "num_experts"),
        ({"mlp_only_layers": 3}, [], "mlp_only_layers"),
    ],
)
def test_init_names_what_it_cannot_serve(keys, options, word, kgen):
    Path("config.json").write_text(json.dumps({"model_type": "qwen3_moe", **keys}))
    assert_refused(kgen("init", "--model", ".", *options), word)


def test_router_logits_can_still_be_had(tiny_model):
    model = tiny_model("qwen3_moe")
    expected = forward(copy.deepcopy(model), output_router_logits=True)
    patch = library.patch(model)
    got = forward(model, output_router_logits=True)
    assert_close((got.router_logits, got.aux_loss), (expected.router_logits, expected.aux_loss))
    assert expert_calls(patch) == 0
    forward(model)
    assert expert_calls(patch) == 2


def jittered(model):
    model.train().model.layers[0].mlp.jitter_noise = 0.5


def own_experts(model):
    functions = transformers.integrations.moe.ALL_EXPERTS_FUNCTIONS
    functions["halved"] = lambda module, x, experts, shares: x / 2
    model.config._experts_implementation = "halved"


@pytest.mark.parametrize(
    ("model_type", "change", "reason"),
    [
        ("mixtral", jittered, "jitter"),
        ("mixtral", own_experts, "halved"),
        ("mixtral", lambda model: setattr(model.model.layers[0].mlp.gate, "top_k", 1), "top_k"),
        ("olmoe", lambda model: setattr(model.config, "clip_qkv", 0.1), "clips"),
    ],
)
def test_what_the_kernels_lack_takes_the_original_path(model_type, change, reason, tiny_model):
    model = tiny_model(model_type, num_hidden_layers=1)
    plain, patch, results = copy.deepcopy(model), library.patch(model), []
    for each in (model, plain):
        change(each)
        torch.manual_seed(1)
        results.append(forward(each).logits)
    assert_close(*results)
    assert reason in str(patch)


def test_experts_with_another_activation_are_left(tiny_model):
    model = tiny_model("mixtral", hidden_act="gelu", num_hidden_layers=1)
    expected, patch = forward(model).logits, library.patch(model)
    assert "activation" in patch.left["model.layers.0.mlp"]
    assert_close(forward(model).logits, expected)


def test_a_compiled_model_keeps_the_kernels(tiny_model, launches):
    model = tiny_model("qwen2_moe", num_hidden_layers=1)
    expected, patch = forward(model).logits, library.patch(model)
    model.forward = torch.compile(model.forward, backend="aot_eager", fullgraph=True)
    assert_close(forward(model).logits, expected)
    assert launches["moe"] and not patch.fallbacks


def packed_like(weight, scheme):
    """Random weights of this shape."""
    experts, n, k = weight.shape
    scales = torch.rand(experts, *scheme.scales_shape(n, k)) * 0.02 + 0.01
    zeros = torch.randint(6, 10, scales.shape).half() if scheme.zero_points else None
    if scheme.is_integer:
        packed, scales = layout.pack(torch.randint(16, weight.shape), scheme.bits), scales.half()
    else:
        packed = (5 * torch.randn(weight.shape)).to(torch.float8_e4m3fn)
    return PackedWeight(scheme, packed, scales, zeros, None, None, weight.dtype).to(weight.device)


@pytest.mark.parametrize(
    "scheme",
    [Scheme("int4", 32, zero_points=True), Scheme("fp8", 32, 32, fp8_activations=True)],
    ids=lambda scheme: scheme.weights,
)
def test_packed_experts_generate_as_their_dequantized_twins(scheme, tiny_model, device):
    model = tiny_model("qwen3_moe", torch.float16, num_hidden_layers=1)
    twin = copy.deepcopy(model)
    mlp, theirs = model.model.layers[0].mlp, twin.model.layers[0].mlp.experts
    weights = [packed_like(each, scheme) for each in (theirs.gate_up_proj, theirs.down_proj)]
    mlp.experts = PackedExperts(mlp.experts, *weights)
    theirs.gate_up_proj.data, theirs.down_proj.data = (each.dequantized() for each in weights)
    assert_close(forward(model).logits, forward(twin).logits, 5e-3)

    patch = library.patch(model, strict=True)
    options = {"max_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}
    ids = torch.tensor([[5, 9, 2, 7]], device=device)
    assert_close(model.generate(ids, **options).logits, twin.generate(ids, **options).logits, 1e-2)
    assert expert_calls(patch) == 3
