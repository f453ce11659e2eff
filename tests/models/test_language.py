"""`kgen.patch` on transformers' language models."""

import copy
import gc
from pathlib import Path

import pytest
import torch
from architectures import DENSE, MULTIMODAL, PARTS
from support import ROOT

import kgen as library


@torch.no_grad()
def logits(model):
    return model(torch.tensor([[5, 9, 2], [7, 1, 3]], device=model.device)).logits


def assert_same_logits(got, expected):
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


def kernel_files():
    return {path.stem for path in Path("generated").glob("*.py")}


def storage_bytes(tensors):
    return sum(
        {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values()
    )


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        *((name, {}) for name in DENSE),
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("granite", {"residual_multiplier": 0.22}),
        ("phi3", {"partial_rotary_factor": 0.75}),
    ],
)
def test_the_manifest_from_init_is_just_what_patch_needs(model_type, options, tiny_model, kgen):
    model = tiny_model(model_type, **options)
    expected = logits(model)
    model.config.save_pretrained("model")
    assert kgen("init", "--model", "model").exit_code == kgen("render").exit_code == 0
    with library.patch(model, "generated") as patch:
        assert patch.swapped.keys() == {"generate", "model.layers.0", "model.layers.1"}
        assert patch.left.keys() == {"model.embed_tokens", "model.norm", "lm_head"}
        assert {*patch.swapped["generate"].split(", ")} == kernel_files()

    Path("kgen.toml").unlink()
    assert kgen("init", "--model", "model", "--fallbacks").exit_code == 0
    assert kgen("render").exit_code == 0
    patch = library.patch(model, "generated")
    assert list(patch.left) == ["model.embed_tokens"]
    assert_same_logits(logits(model), expected)
    has_norms_after = any(
        getattr(p, "ffn_branch", None) and p.ffn_branch.after for p in PARTS[model_type]
    )
    assert patch.calls.total() == 2 * (5 + 2 * has_norms_after) + 2
    assert not patch.fallbacks

    # With a hook, a layer goes module by module.
    for layer in model.model.layers:
        layer.mlp.down_proj.register_forward_hook(lambda *_: None)
    assert_same_logits(logits(model), expected)
    used = {*patch.calls, *patch.swapped["generate"].split(", ")}
    assert used == kernel_files()


@pytest.mark.parametrize("model_type", MULTIMODAL)
def test_init_covers_a_multimodal_models_language_model(model_type, tiny_multimodal, kgen):
    model = tiny_multimodal(model_type)
    model.config.save_pretrained("model")
    assert "all but its language model" in kgen("init", "--model", "model").stdout
    kgen("render")
    patch = library.patch(model, "generated")
    assert "generate" in patch.swapped, patch.left
    assert not [name for name in patch.left if "language_model.layers" in name]


@pytest.mark.parametrize(
    ("model_type", "options", "left"),
    [
        ("gpt2", {}, "Embedding"),
        ("bert", {}, "Embedding"),
        ("modernbert", {"cls_token_id": 1, "sep_token_id": 2}, "Embedding"),
        ("mamba", {}, "Conv1d"),
        ("recurrent_gemma", {"block_types": ["recurrent", "attention"], "lru_width": 32}, "Conv1d"),
    ],
)
def test_any_other_model_gets_its_norms_and_linear_layers(model_type, options, left, kgen, device):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "vocab_size": 96, "pad_token_id": 0}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": 64}
    config = transformers.AutoConfig.for_model(model_type, **sizes, **options)
    model = transformers.AutoModel.from_config(config).to(device).eval()
    model.save_pretrained("model")
    assert left in kgen("init", "--model", "model").stdout
    assert kgen("render").exit_code == 0

    tokens = torch.tensor([[5, 9, 2]], device=device)
    with torch.no_grad():
        expected = model(tokens)[0]
        patch = library.patch(model, "generated")
        assert_same_logits(model(tokens)[0], expected)
    assert any("norm" in name for name in patch.calls) and not patch.fallbacks
    assert all(reason.startswith("kgen does not patch") for reason in patch.left.values())


def test_a_norm_that_computes_something_else_is_left(device):
    models = pytest.importorskip("transformers").models
    centred = models.cohere.modeling_cohere.CohereLayerNorm(32).to(device)
    assert not library.patch(centred).swapped
    offset = models.gemma.modeling_gemma.GemmaRMSNorm(32).to(device)
    assert library.patch(offset).swapped[""].endswith("weight_offset1")


@pytest.mark.parametrize("model_type", ["llama", "gemma3_text"])
def test_norms_round_as_transformers_do(model_type, tiny_model, device):
    norm = tiny_model(model_type, torch.bfloat16).model.norm
    x = torch.randn(16, 64, device=device).bfloat16()
    with torch.no_grad():
        expected = norm(x)
        assert library.patch(norm).swapped
        assert (norm(x) != expected).float().mean() < 0.005  # the other rounding: about 0.25


def test_weights_are_neither_changed_nor_doubled_and_undo_restores_all(tiny_model, launches):
    model = tiny_model()
    before, expected = copy.deepcopy(model.state_dict()), logits(model)
    parameters, size = list(model.parameters()), storage_bytes(model.parameters())

    def live_bytes():
        gc.collect()
        return storage_bytes(
            o for o in gc.get_objects() if type(o) in (torch.Tensor, torch.nn.Parameter)
        )

    live = live_bytes()
    with library.patch(model):
        logits(model)
        torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
        assert list(model.state_dict()) == list(before)
        assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
        assert storage_bytes(model.parameters()) == size and live_bytes() <= live

    launches.clear()
    assert torch.equal(logits(model), expected) and not launches
    assert not any("forward" in vars(module) for module in model.modules())
    assert all(p.untyped_storage().nbytes() == p.nbytes for p in model.parameters())


def test_a_patched_model_can_be_saved_loaded_copied_and_converted(tiny_model, tmp_path):
    model, other = tiny_model(), tiny_model()
    library.patch(model)
    for parameter in other.parameters():
        parameter.data *= 0.9
    model.load_state_dict(other.state_dict())
    expected = logits(other)
    assert_same_logits(logits(model), expected)
    assert_same_logits(logits(copy.deepcopy(model)), expected)
    model.save_pretrained(tmp_path)
    assert_same_logits(logits(type(model).from_pretrained(tmp_path).to(model.device)), expected)
    assert torch.equal(logits(model.double()), logits(other.double()))


def test_gradients_take_the_original_path(tiny_model, launches, device):
    def gradients(model):
        tokens = torch.tensor([[5, 9, 2]], device=device)
        model(tokens, labels=tokens).loss.backward()
        return [parameter.grad for parameter in model.parameters()]

    model = tiny_model()
    library.patch(model)
    torch.testing.assert_close(gradients(model), gradients(tiny_model()))
    assert not launches


def test_hooks_on_fused_modules_still_fire(tiny_model):
    model, plain = tiny_model(), tiny_model()
    library.patch(model)
    for each in (model, plain):
        layer = each.model.layers[0]
        for module in (layer.mlp.up_proj, layer.self_attn.k_proj, layer.post_attention_layernorm):
            module.register_forward_hook(lambda module, inputs, output: 2 * output)
    assert_same_logits(logits(model), logits(plain))


def test_it_generates_the_same_tokens_with_a_cache(tiny_model, device):
    model, prompt = tiny_model("qwen3"), torch.tensor([[5, 9, 2]], device=device)
    expected = model.generate(prompt, max_new_tokens=3, do_sample=False)
    with torch.inference_mode(), library.patch(model):
        assert torch.equal(model.generate(prompt, max_new_tokens=3, do_sample=False), expected)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "proportional", "partial_rotary_factor": 0.5},
        {"rope_type": "linear", "partial_rotary_factor": 0.5, "factor": 2.0},
        {"rope_type": "default", "partial_rotary_factor": 0.3},  # of 32, which rounds up to 10
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_each_kind_of_rope_turns_its_own_part_of_a_head(rope, training, tiny_model, kgen, device):
    """With the kernels that `init` plans, so that it must agree too."""
    model = tiny_model("glm4", num_hidden_layers=1, rope_parameters=rope | {"rope_theta": 100.0})
    model.save_pretrained("model")
    assert kgen("init", "--model", "model", *["--training"] * training).exit_code == 0
    assert kgen("render").exit_code == 0
    prompt = torch.tensor([[5, 9, 2]], device=device)
    options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}

    def outcome():
        return logits(model) if training else model.generate(prompt, **options).logits

    expected = outcome()
    patch = library.patch(model, "generated", training=training, strict=True)
    assert_same_logits(outcome(), expected)
    assert any(name.startswith("rope") for name in patch.calls)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("scheme", ["W4A16", "FP8_DYNAMIC"])
def test_a_model_that_compressed_tensors_unpacks(scheme, training, tiny_model, tmp_path, device):
    packer = pytest.importorskip("compressed_tensors")
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1}
    model = tiny_model(**sizes).cpu()
    config = packer.QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head"])
    packer.quantization.apply_quantization_config(model, config)
    for name, weight in model.named_parameters():
        if name.endswith(("scale", "zero_point")):
            weight.data.fill_(0.04 * name.endswith("scale"))
    compressor = packer.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)

    model, plain = (type(model).from_pretrained(tmp_path).to(device) for _ in range(2))
    patch = library.patch(model, training=training)
    for _ in range(2):  # the first call unpacks the weights, and wraps every forward
        patch.calls.clear()
        assert_same_logits(logits(model), logits(plain))
        assert any("rmsnorm" in name for name in patch.calls)
    patch.undo()
    patch.calls.clear()
    assert torch.equal(logits(model), logits(plain)) and not patch.calls


def test_a_folder_of_the_first_release_still_patches(tiny_model):
    model = tiny_model(vocab_size=64, intermediate_size=64)
    expected = logits(model)
    patch = library.patch(model, ROOT / "tests/stored/format-1/generated")
    assert_same_logits(logits(model), expected)
    assert patch.calls.keys() == {"norm", "add_norm", "square"} and not patch.fallbacks
    assert patch.left["model.layers.0.self_attn"] == "qkv takes one weight; render it again"


def test_what_is_left_is_reported_with_its_reason(tiny_model, kgen):
    model = tiny_model()
    kgen("render", "rmsnorm", "--hidden-size=64", "--dtype=fp32", "--eps=1e-4", "--rounding=llama")
    patch = library.patch(model, "generated")
    assert len(patch.swapped) == 5 and "no kernel like" in patch.left["generate"]
    assert patch.left["lm_head"] == "generated has no kernel like gemm_n96_k64_fp32"
    assert "5 like model.layers.0.input_layernorm: rmsnorm_h64" in str(patch)
    assert "replaced already" in library.patch(model).left["model.norm"]
    assert "meta" in library.patch(tiny_model().to("meta")).left["lm_head"]
    with pytest.raises(library.KgenError, match="no generated files"):
        library.patch(model, "absent")


@pytest.mark.slow
def test_smollm2_gives_the_same_logits_and_next_token(launches, device):
    transformers, name = pytest.importorskip("transformers"), "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    except OSError:
        pytest.skip(f"cannot download {name}")
    tokens = tokenizer("The capital of France is", return_tensors="pt").input_ids.to(device)
    with torch.no_grad():
        truth = copy.deepcopy(model).to(device).float()(tokens).logits
        expected = model.to(device)(tokens).logits
        library.patch(model)
        got = model(tokens).logits

    assert (got - truth).norm() < 1.5 * (expected - truth).norm()
    assert got[0, -1].argmax() == expected[0, -1].argmax()
    assert tokenizer.decode(got[0, -1].argmax()) == " Paris"
    assert (launches["rmsnorm"], launches["rope"]) == (1, 30)
    assert launches["gemm"] >= 4 * 30 + 1
