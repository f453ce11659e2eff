"""`kgen.patch` and `kgen init` on models whose linear layers are packed."""

import copy
import itertools
import json
from pathlib import Path

import pytest
import torch
from support import assert_refused

import kgen as library
from kgen.patcher.linear import packed
from kgen.patcher.quantized.modules import PackedLinear
from kgen.patcher.quantized.scheme import Scheme
from kgen.planner import building, config, random_weights

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.usefixtures("no_gradients")

import checkpoints  # noqa: E402

SIZES = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1}
INT4 = Scheme("int4", 32)
GPTQ = Scheme("int4", 32, zero_points=True, act_order=True)
BLOCKS = Scheme("fp8", 128, 128, fp8_activations=True)


def but_the_head(scheme):
    return lambda name: None if name.endswith(("lm_head", "gate")) else scheme


@pytest.fixture
def twins(tiny_model):
    """A model with packed weights, and one with the same weights dequantized."""

    def build(scheme_of, model_type="llama", change=lambda model: None, **options):
        model = tiny_model(model_type, torch.float16, **SIZES | options)
        twin = copy.deepcopy(model)
        random_weights.pack_linears(model, scheme_of, twin.device)
        change(model)
        for name, module in model.named_modules():
            if type(module) is PackedLinear:
                twin.get_submodule(name).weight.data = module.dequantized()
        return model, twin

    return build


def logits(model, tokens=3):
    return model(torch.arange(1, tokens + 1, device=model.device)[None]).logits


def generated(model):
    """The tokens are forced, or a near tie could send two models different ways."""
    options = {"max_new_tokens": 2, "return_dict_in_generate": True, "output_logits": True}
    options["sequence_bias"] = [[[7], 100.0]]
    return model.generate(torch.tensor([[5, 9, 2]], device=model.device), **options).logits


def assert_close(got, expected):
    torch.testing.assert_close(got, expected, rtol=1e-2, atol=1e-2)


def packed_calls(patch):
    return sum(count for name, count in patch.calls.items() if name.startswith("quantized_gemm"))


def reorder(*paths):
    def change(model):
        for linear in map(model.model.layers[0].get_submodule, paths):
            linear.load_state_dict(linear.state_dict() | {"order": linear.order.flip(0)})

    return change


def mixed(name):
    if name == "model.layers.0.self_attn.k_proj":
        return None
    return Scheme("int8", 0) if name.startswith("model.layers.1") else INT4


# With the launches of packed GEMMs in one step.
MODELS = {
    "one order for each input": ({"scheme_of": but_the_head(GPTQ), "model_type": "qwen2"}, 4),
    "an order for each projection": (
        {"scheme_of": but_the_head(GPTQ), "change": reorder("self_attn.v_proj", "mlp.up_proj")},
        7,
    ),
    "keys that end within a block": ({"scheme_of": but_the_head(BLOCKS)}, 6),
    "a fused gate that ends within a block": (
        {"scheme_of": but_the_head(BLOCKS), "model_type": "phi3", "intermediate_size": 96},
        4,
    ),
    "layers that differ, and a packed head": ({"scheme_of": mixed, "num_hidden_layers": 2}, 10),
    "a shared expert": (
        {"scheme_of": but_the_head(BLOCKS), "model_type": "qwen2_moe", "num_key_value_heads": 4},
        5,
    ),
}


@pytest.mark.parametrize(("options", "launches"), MODELS.values(), ids=MODELS)
def test_generate_gives_the_logits_of_the_dequantized_twin(options, launches, twins, monkeypatch):
    # On a GPU the prompt is padded, and more than 32 rows would be rounded to FP8.
    monkeypatch.setattr("kgen.patcher.engine.session._ROUND_TOKENS", 8)
    model, twin = twins(**options)
    patch = library.patch(model, strict=True)
    assert "generate" in patch.swapped, patch.left
    assert_close(generated(model), generated(twin))
    assert packed_calls(patch) == 2 * launches


@pytest.mark.parametrize("model_type", ["llama", "gemma2"])
def test_many_rows_reach_the_down_projection_in_fp8(model_type, twins, monkeypatch):
    monkeypatch.setattr(packed, "_FEWEST_FP8_ROWS", 4)
    monkeypatch.setattr(packed, "_has_fp8_cores", lambda x: True)
    model, twin = twins(but_the_head(BLOCKS), model_type, num_key_value_heads=4)
    patch = library.patch(model, strict=True)
    assert_close(logits(model, 3), logits(twin, 3))
    assert not [name for name in patch.calls if name.endswith("put")]
    got, expected = logits(model, 4), logits(twin, 4)
    assert (got - expected).norm() < 0.03 * expected.norm()
    assert [name.split("_")[-1] for name in patch.calls if "put" in name] == ["output", "input"]


def test_a_hooked_layer_goes_module_by_module(twins):
    model, twin = twins(but_the_head(GPTQ), change=reorder("self_attn.v_proj"), mlp_bias=True)
    patch = library.patch(model)
    model.model.layers[0].mlp.down_proj.register_forward_hook(lambda *_: None)
    assert_close(logits(model), logits(twin))
    assert packed_calls(patch) == 6


def test_an_order_that_is_loaded_later_is_noticed(twins):
    model, _ = twins(but_the_head(GPTQ))
    plain, patch = copy.deepcopy(model), library.patch(model)
    for each in (model, plain):
        reorder("self_attn.k_proj")(each)
    assert_close(logits(model), logits(plain))
    assert "order_digest was changed" in patch.fallbacks


@pytest.mark.parametrize(("dtype", "calls"), [(torch.bfloat16, 4), (torch.float32, 0)])
def test_a_cast_model_keeps_its_weights_packed(dtype, calls, twins):
    model, twin = twins(but_the_head(GPTQ))
    patch = library.patch(model)
    got, expected = logits(model.to(dtype)), logits(twin.to(dtype))
    assert (got - expected).norm() < 0.02 * expected.norm()
    assert packed_calls(patch) == calls


def test_gradients_pass_through_packed_layers(twins):
    model, twin = twins(but_the_head(INT4))
    library.patch(model)
    with torch.enable_grad():
        for each in (model, twin):
            logits(each).float().square().mean().backward()
    assert_close(model.model.embed_tokens.weight.grad, twin.model.embed_tokens.weight.grad)


def test_a_compiled_model_keeps_the_kernels(twins, launches):
    model, twin = twins(but_the_head(GPTQ))
    patch = library.patch(model)
    model.forward = torch.compile(model.forward, backend="aot_eager", fullgraph=True)
    assert_close(logits(model), logits(twin))
    assert launches["quantized_gemm"] and not patch.fallbacks


FP8_CONFIG = {"quant_method": "fp8", "weight_block_size": [128, 128]}
GPTQ_CONFIG = {"quant_method": "gptq", "bits": 4, "group_size": 32}


def write_config(model, quantization, **others):
    keys = model.config.to_dict() | {"quantization_config": quantization} | others
    Path("config.json").write_text(json.dumps(keys))


@pytest.mark.parametrize(
    ("model_type", "quantization", "options"),
    [
        ("llama", FP8_CONFIG, {"num_key_value_heads": 4}),
        ("gemma2", FP8_CONFIG, {}),
        (
            "qwen2_moe",
            {"quant_method": "awq", "group_size": 32},
            {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 64},
        ),
        (
            "qwen3",
            GPTQ_CONFIG | {"lm_head": True, "dynamic": {r"-:.*1\.mlp\.up": {}}},
            {"num_hidden_layers": 2},
        ),
    ],
)
def test_the_manifest_from_init_is_just_what_patch_needs(
    model_type, quantization, options, tiny_model, kgen, device
):
    write_config(tiny_model(model_type, torch.float16, **SIZES | options), quantization)
    assert kgen("init", "--model", ".").exit_code == kgen("render").exit_code == 0
    model = building.build(config.read("."), device)
    expected, patch = logits(model), library.patch(model, "generated")
    assert_close(logits(model), expected)
    assert packed_calls(patch) and not patch.fallbacks

    for name, reason in patch.left.items():
        assert name == "model.embed_tokens" or "each needs a launch" in reason
    for layer in model.model.layers:  # which so goes module by module
        layer.self_attn.o_proj.register_forward_hook(lambda *_: None)
    assert_close(logits(model), expected)
    used = {*patch.calls, *patch.swapped["generate"].split(", ")}
    assert used == {path.stem for path in Path("generated").glob("*.py")}


def test_init_covers_orders_that_differ_and_orders_that_do_not(tiny_model, kgen, device):
    write_config(tiny_model("llama", torch.float16, **SIZES), GPTQ_CONFIG | {"desc_act": True})
    assert kgen("init", "--model", ".").exit_code == kgen("render").exit_code == 0
    for change in (reorder(), reorder("self_attn.k_proj", "mlp.up_proj")):
        change(model := building.build(config.read("."), device))
        assert "generate" in library.patch(model, "generated").swapped


@pytest.mark.parametrize(
    ("keys", "options", "words"),
    [
        ({"quantization_config": GPTQ_CONFIG | {"bits": 3}}, [], "quantization_config.bits"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, [], "bitsandbytes"),
        ({"intermediate_size": 100}, [], "down_proj"),
        ({"model_type": "gpt2"}, [], "Conv1D"),
        ({"dtype": "float32"}, [], "--dtype"),
        ({}, ["--tp", 2], "--tp"),
        ({}, ["--training"], "--training"),
    ],
)
def test_init_names_what_it_cannot_serve(keys, options, words, tiny_model, kgen):
    write_config(tiny_model("llama", torch.float16, **SIZES), GPTQ_CONFIG, **keys)
    assert_refused(kgen("init", "--model", ".", *options), words)


@pytest.mark.parametrize(
    ("name", "model_type"),
    [
        ("fp8 blocks", "mixtral"),
        ("gptq, act order", "phi3"),
        *(pytest.param(name, "qwen2", marks=pytest.mark.slow) for name in checkpoints.FORMATS),
    ],
)
def test_init_writes_the_kernels_of_a_loaded_checkpoint(
    name, model_type, tiny_model, tmp_path, kgen, device
):
    plain = tiny_model(model_type, torch.float16, **SIZES).cpu()
    made = checkpoints.FORMATS[name]()
    folder, twin = checkpoints.write(plain, tmp_path, *made, checkpoints.is_projection)
    assert kgen("init", "--model", folder).exit_code == kgen("render").exit_code == 0
    model = library.load(folder, patched=False)
    patch = library.patch(model, "generated", strict=True)
    assert "generate" in patch.swapped, patch.left
    assert_close(generated(model), generated(type(plain).from_pretrained(twin).to(device)))


def assert_init_serves(folder, kgen):
    """Every module that the JIT serves, but for an adapter's own small matrices."""
    assert kgen("init", "--model", folder).exit_code == kgen("render").exit_code == 0
    patches = [library.patch(library.load(folder, patched=False), k) for k in ("generated", None)]
    got, expected = ({name for name in p.swapped if "lora_" not in name} for p in patches)
    assert got == expected, patches[0].left
    assert any("quantized_gemm" in kernels for kernels in patches[0].swapped.values())
    return got


def test_init_sees_in_the_tensors_what_the_config_does_not_say(tiny_model, tmp_path, kgen):
    """That the head is packed and the keys are not, and that scales come in two dtypes."""
    (keys, pack), dtypes = checkpoints.gptq(), itertools.cycle([torch.float32, torch.float16])

    def in_turns(weight):
        tensors, twin = pack(weight)
        return tensors | {"scales": tensors["scales"].to(next(dtypes))}, twin

    def chosen(name):
        return name.endswith(("_proj", "lm_head")) and not name.endswith("k_proj")

    plain = tiny_model("llama", torch.float16, **SIZES).cpu()
    folder, _ = checkpoints.write(plain, tmp_path, keys, in_turns, chosen)
    assert "generate" in assert_init_serves(folder, kgen)


def test_init_serves_the_projections_under_an_adapter(tiny_model, tmp_path, kgen):
    peft = pytest.importorskip("peft")
    plain = tiny_model("llama", torch.float16, **SIZES).cpu()
    folder, _ = checkpoints.write(plain, tmp_path, *checkpoints.fp8())
    lora = peft.LoraConfig(r=2, target_modules=["v_proj", "up_proj"])
    peft.get_peft_model(plain, lora).save_pretrained(folder)
    assert "model.layers.0.mlp.up_proj.base_layer" in assert_init_serves(folder, kgen)


def test_init_serves_a_quantized_model_that_has_no_description(tiny_model, tmp_path, kgen):
    plain = tiny_model("opt", torch.float16, ffn_dim=64, **SIZES).cpu()
    folder, _ = checkpoints.write(plain, tmp_path, *checkpoints.fp8())
    assert "model.decoder.layers.0.self_attn.q_proj" in assert_init_serves(folder, kgen)


def test_init_and_random_weights_follow_experts_that_differ(tiny_model, kgen, device):
    sizes = SIZES | {"num_local_experts": 2, "intermediate_size": 64}
    keys = GPTQ_CONFIG | {"desc_act": True, "dynamic": {r".*w2$": {"group_size": 64}}}
    write_config(tiny_model("mixtral", torch.float16, **sizes), keys)
    assert kgen("init", "--model", ".").exit_code == kgen("render").exit_code == 0
    model = building.build(config.read("."), device)
    experts = model.model.layers[0].mlp.experts
    assert experts.gate_up.scheme.act_order and experts.down.scheme.group_size == 64
    assert "generate" in library.patch(model, "generated").swapped
