"""`kgen.load`: each format against its makers' own code, and checkpoints that do not fit."""

import copy
import json
import os
import shutil

import pytest
import torch
from architectures import CAUSAL, SPARSE

import kgen as library
from kgen.patcher.hf.checkpoints import formats, quant_methods
from kgen.patcher.hf.checkpoints.errors import CheckpointError
from kgen.patcher.quantized import layout
from kgen.patcher.quantized.modules import PackedLinear, PackedWeight
from kgen.patcher.quantized.scheme import Scheme

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.usefixtures("no_gradients")

import checkpoints  # noqa: E402
from checkpoints import FORMATS, edit_config, load_file  # noqa: E402

Q = "model.layers.0.self_attn.q_proj"


@pytest.fixture
def write(tiny_model, tmp_path):
    def both(name, model_type="qwen2", chosen=checkpoints.is_projection, **options):
        options = {"num_hidden_layers": 1, "intermediate_size": 128, **options}
        model = tiny_model(model_type, torch.float16, **options).cpu()
        made = FORMATS[name]() if isinstance(name, str) else name
        return checkpoints.write(model, tmp_path, *made, chosen)

    return both


def logits(model):
    return model(torch.tensor([[5, 9, 2, 7]], device=model.device)).logits


def assert_equals_its_twin(model, twin_folder):
    """Every weight and buffer, as transformers loads them. Scales round once in either."""
    twin = type(model).from_pretrained(twin_folder).to(model.device)
    theirs = dict(twin.named_parameters(remove_duplicate=False)) | dict(twin.named_buffers())
    for name, expected in theirs.items():
        path, _, attribute = name.rpartition(".")
        module = model.get_submodule(path)
        if isinstance(module, PackedLinear) and attribute == "weight":
            got = module.dequantized()
        else:
            got = getattr(module, attribute, None)
            got = getattr(module, attribute[:-5]).dequantized() if got is None else got
        torch.testing.assert_close(got, expected, rtol=0, atol=0, msg=lambda m, n=name: f"{n}: {m}")
    torch.testing.assert_close(logits(model), logits(twin), rtol=5e-3, atol=5e-3)
    assert not any(module.training for module in model.modules())


def assert_refused(folder, *words, **options):
    with pytest.raises(library.KgenError) as caught:
        library.load(folder, **options)
    assert [word for word in words if word not in str(caught.value)] == [], caught.value


def change(folder, **changes):
    """Each is a function of the tensor, if there is one, and gives None to drop it."""
    tensors = load_file(folder / "model.safetensors")
    tensors |= {name: make(tensors.get(name)) for name, make in changes.items()}
    checkpoints.save({name: each for name, each in tensors.items() if each is not None}, folder)


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_gives_the_weights_that_its_makers_read(name, write, monkeypatch):
    monkeypatch.setattr(formats, "_AT_ONCE", 64 * 24)  # several steps, and a short one
    folder, twin = write(name)
    model = library.load(folder, patched=False)
    assert_equals_its_twin(model, twin)
    expected = quant_methods.of_config(json.loads((folder / "config.json").read_text()))
    linears = [m for m in model.named_modules() if m[0].endswith(("_proj", "lm_head"))]
    assert [getattr(m, "scheme", None) for _, m in linears] == [
        expected.scheme_of(path) for path, _ in linears
    ]
    assert sum(isinstance(module, PackedLinear) for _, module in linears) == 7


@pytest.mark.parametrize(
    ("name", "model_type"),
    [
        ("gptq, act order", "qwen2"),
        ("awq", "mixtral"),
        ("fp8 blocks", "qwen3_moe"),
        ("ct int4", "llama"),
        *(pytest.param(name, "qwen3", marks=pytest.mark.slow) for name in FORMATS),
    ],
)
def test_the_kernels_give_the_logits_and_tokens_of_the_twin(name, model_type, write, launches):
    folder, twin_folder = write(name, model_type)
    model = library.load(folder, strict=True)
    twin = type(model).from_pretrained(twin_folder).to(model.device)
    torch.testing.assert_close(logits(model), logits(twin), rtol=1e-2, atol=1e-2)

    ids = torch.tensor([[5, 9, 2]], device=model.device)
    options = {"max_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}
    got, expected = model.generate(ids, **options), twin.generate(ids, **options)
    torch.testing.assert_close(got.logits, expected.logits, rtol=1e-2, atol=1e-2)
    assert torch.equal(got.sequences, expected.sequences)
    assert launches["quantized_gemm"] and launches["decode_attention"]
    assert bool(launches["moe"]) == (model_type in SPARSE)


def test_fp8_blocks_are_those_of_transformers_loader(write, device):
    folder, _ = write("fp8 blocks")
    keys = transformers.FineGrainedFP8Config(weight_block_size=(32, 64), dequantize=True)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=keys)
    ours = library.load(folder, patched=False).get_submodule(Q).dequantized()
    torch.testing.assert_close(ours.cpu(), theirs.get_submodule(Q).weight.half().cpu())


def test_the_size_of_a_block_comes_from_the_config(write):
    folder, twin = write(checkpoints.fp8((128, 128)), intermediate_size=200)
    assert_equals_its_twin(library.load(folder, patched=False), twin)


def test_a_gptq_zero_of_0_borrows_from_its_neighbour(write):
    """As GPTQModel writes them: it subtracts from whole words."""
    folder, _ = write("gptq")
    change(folder, **{f"{Q}.qzeros": lambda words: words.fill_(0x70500F10 - 0x11111111)})
    zeros = library.load(folder, patched=False).get_submodule(Q).zeros
    assert zeros[:8, 0].tolist() == [0, 1, 15, 0, 0, 5, 0, 7]


def test_compressed_tensors_of_earlier_versions_have_an_activation_order(write):
    config, pack = FORMATS["ct int4"]()
    config["config_groups"]["group_0"]["weights"]["actorder"] = "group"
    from compressed_tensors.compressors.pack_quantized import helpers

    def shuffled(weight):
        (tensors, twin), order = pack(weight), torch.randperm(weight.shape[1])
        values = helpers.unpack_from_int32(tensors["weight_packed"], 4, weight.shape)
        tensors["weight_packed"] = helpers.pack_to_int32(values[:, order], 4)
        return tensors | {"weight_g_idx": (order // 32).int()}, twin[:, order]

    folder, twin = write((config, shuffled))
    assert_equals_its_twin(library.load(folder, patched=False), twin)


@pytest.mark.parametrize(
    ("name", "model_type"),
    [("gptq", "mixtral"), ("awq", "qwen2_moe"), ("fp8 blocks", "qwen3_moe"), ("ct int4", "olmoe")],
)
def test_experts_are_stacked(name, model_type, write):
    sizes = {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 64}
    folder, twin = write(name, model_type, **sizes, intermediate_size=32)
    model = library.load(folder, patched=False)
    assert isinstance(model.model.layers[0].mlp.experts.down, PackedWeight)
    assert_equals_its_twin(model, twin)
    assert_equals_its_twin(library.load(twin, patched=False), twin)


def test_a_quantized_router_and_embedding_are_expanded(write):
    ends = ("_proj", ".gate", "expert_gate", "embed_tokens")
    options = {"chosen": lambda module: module.endswith(ends), "tie_word_embeddings": True}
    folder, twin = write("ct fp8 rows", "qwen2_moe", **options)
    model = library.load(folder, patched=False)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_equals_its_twin(model, twin)


@pytest.mark.parametrize("model_type", ["gemma3", "mistral3", "qwen2_5_vl"])
def test_a_multimodal_model_has_other_names_in_its_checkpoint(
    model_type, tiny_multimodal, tmp_path
):
    model = tiny_multimodal(model_type).half().cpu()
    folder, twin = checkpoints.write(model, tmp_path, *checkpoints.fp8())
    assert_equals_its_twin(library.load(folder, patched=False), twin)


@pytest.mark.parametrize("model_type", ["llama", "gemma3_text", "gpt2"])
def test_a_plain_model_in_shards_is_patched_and_saves(model_type, tiny_model, tmp_path, launches):
    original = tiny_model(model_type, num_hidden_layers=1, tie_word_embeddings=True)
    original.generation_config.max_new_tokens = 3
    original.save_pretrained(tmp_path / "a", max_shard_size="40KB")
    model = library.load(tmp_path / "a")
    assert model.lm_head.weight is model.get_input_embeddings().weight
    assert model.generation_config.max_new_tokens == 3
    assert_equals_its_twin(model, tmp_path / "a")
    assert launches["gemm"]
    model.save_pretrained(tmp_path / "b")
    assert_equals_its_twin(library.load(tmp_path / "b", patched=False), tmp_path / "a")
    assert library.load(tmp_path / "b", dtype=torch.bfloat16, patched=False).dtype == torch.bfloat16


@pytest.mark.parametrize("model_type", CAUSAL)
def test_each_architecture_loads_as_in_transformers(model_type, tiny_model, tmp_path):
    tiny_model(model_type, torch.bfloat16).save_pretrained(tmp_path)
    assert_equals_its_twin(library.load(tmp_path, patched=False), tmp_path)


@pytest.mark.slow
def test_a_model_from_the_hub_is_the_one_that_transformers_loads():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert_equals_its_twin(library.load(name, patched=False), name)


def test_it_shows_progress_and_holds_no_view_of_the_files(write, capsys):
    folder, twin = write("fp8 blocks")
    capsys.readouterr()
    model = library.load(folder, patched=False)
    assert "Repacking: 100%" in capsys.readouterr().err
    with (folder / "model.safetensors").open("r+b") as file:
        file.write(bytes((folder / "model.safetensors").stat().st_size))
    assert_equals_its_twin(model, twin)


def test_a_packed_model_refuses_to_save_but_its_state_round_trips(write, tmp_path):
    folder, twin = write("gptq, act order")
    model = library.load(folder, patched=False)
    other = copy.deepcopy(model)
    for each in (model, model.model, other):
        with pytest.raises(ValueError, match="repacked"):
            each.save_pretrained(tmp_path / "saved")
    assert not (tmp_path / "saved").exists()
    for tensor in other.state_dict().values():
        tensor.zero_()
    other.load_state_dict(model.state_dict())
    assert_equals_its_twin(other, twin)


def test_what_packers_add_in_vain_is_dropped(write):
    folder, twin = write("gptq")
    extras = ("model.layers.0.mlp.down_proj.bias", "model.layers.0.self_attn.rotary_emb.inv_freq")
    change(folder, **dict.fromkeys(extras, lambda _: torch.zeros(64)))
    assert_equals_its_twin(library.load(folder, patched=False), twin)


@pytest.mark.parametrize(
    ("name", "tensor", "make", "word"),
    [
        ("gptq", f"{Q}.qzeros", lambda _: None, "missing"),
        ("gptq", f"{Q}.qweight", lambda words: words.T, "[8, 128]"),
        ("gptq", f"{Q}.g_idx", lambda groups: groups.flip(0), "activation order"),
        ("gptq, act order", f"{Q}.g_idx", lambda groups: groups + 1, "groups of 32"),
        ("gptq, act order", f"{Q}.g_idx", lambda _: None, "missing"),
        ("gptq, symmetric", f"{Q}.qzeros", lambda words: words + 1, "symmetric"),
        ("gptq", "model.layers.0.mlp.down_proj.bias", lambda _: torch.ones(64), "no place"),
        ("ct int4", f"{Q}.weight_shape", lambda shape: shape.flip(0), "[64, 128]"),
        ("ct int4", f"{Q}.weight_zero_point", lambda _: torch.ones(128, 2).char(), "symmetric"),
        ("ct int4", f"{Q}.pre_quant_scale", lambda _: torch.ones(64), "no place"),
        ("fp8 blocks", f"{Q}.weight", lambda weight: weight.to(torch.float8_e5m2), "F8_E5M2"),
        ("fp8 blocks", f"{Q}.weight_scale_inv", lambda scales: scales / 0, "not finite"),
        ("fp8 blocks", "norm.weight", lambda _: torch.ones(64), "differ"),
        ("fp8 blocks", "model.norm.weight", lambda _: None, "missing"),
        ("fp8 blocks", "model.norm.weight", lambda weight: weight[:1], "[64]"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(name, tensor, make, word, write):
    folder, _ = write(name)
    change(folder, **{tensor: make})
    assert_refused(folder, tensor, word)


@pytest.mark.parametrize(
    ("name", "model_type", "options", "words"),
    [
        ("fp8 blocks", "mixtral", {"intermediate_size": 48}, ["mlp.experts", "blocks of 32"]),
        ("fp8 blocks", "mixtral", {"chosen": lambda m: m.endswith("1.w1")}, ["alike"]),
        ("ct w8a8", "llama", {"intermediate_size": 48}, ["down_proj", "multiple of 32"]),
        ("fp8 tensor", "gpt2", {}, ["c_proj", "Conv1D"]),
    ],
)
def test_a_module_that_cannot_be_packed_is_named(name, model_type, options, words, write):
    assert_refused(write(name, model_type, **options)[0], *words)


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_a_config_that_belies_its_tensors_is_refused(model_type, write):
    folder, twin = write("fp8 tensor", model_type)
    edit_config(folder, quantization_config=None)
    assert_refused(folder, "_proj")
    edit_config(twin, vocab_size=100)
    assert_refused(twin, "weight", "[100, 64]")
    edit_config(twin, vocab_size=96, num_hidden_layers=2)
    assert_refused(twin, ".1.", "missing")


def test_a_damaged_shard_is_named(tiny_model, tmp_path):
    tiny_model().save_pretrained(tmp_path, max_shard_size="100KB")
    first, second, *_ = sorted(tmp_path.glob("*.safetensors"))
    shutil.copy(first, second)
    assert_refused(tmp_path, f"is not in {second.name}")
    for size in (second.stat().st_size - 1, 20, 0):
        os.truncate(second, size)
        assert_refused(tmp_path, second.name, "truncated")
    second.unlink()
    assert_refused(tmp_path, second.name, "missing")
    index = tmp_path / "model.safetensors.index.json"
    for text, word in [
        ('{"weight_map": {"a": "../b"}}', "outside"),
        ("{}", "weight_map"),
        ("{", ""),
    ]:
        index.write_text(text)
        assert_refused(tmp_path, index.name, word)


def test_no_pickle_is_loaded(tiny_model, tmp_path):
    model = tiny_model()
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    assert_refused(tmp_path, "no pickle")


def test_bad_arguments_are_named(write, tmp_path):
    folder, _ = write("fp8 tensor")
    assert_refused(folder, "quantized", "dtype=", dtype=torch.float32)
    assert_refused(folder, "dtype", dtype="half")
    assert_refused(folder, "device", device="cuda:99")
    assert_refused(folder, "revision", revision="main")
    assert_refused(tmp_path, "config.json")
    assert_refused(tmp_path / "nowhere", "neither a folder")
    edit_config(folder, model_type="homemade")
    assert_refused(folder, "homemade")


def quant_config_of(config, **others):
    return quant_methods.of_config({"quantization_config": config, **others})


def compressed(compression="pack-quantized", **weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 128, **weights}}
    return {
        "quant_method": "compressed-tensors",
        "format": compression,
        "config_groups": {"a": group},
    }


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method is 'bitsandbytes'"),
        ({"bits": 4}, "quant_method is missing"),
        ("gptq", "needs to be a table"),
        ({"quant_method": "gptq", "bits": 3}, "bits is 3"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 16}, "group_size is 16"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"+:(": {}}}, "regular expression"),
        ({"quant_method": "awq", "version": "gemv"}, "gemv"),
        ({"quant_method": "awq", "modules_to_not_convert": "gate"}, "list of names"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        ({"quant_method": "fp8", "weight_block_size": [128, 100]}, "weight_block_size"),
        (compressed("mxfp8-quantized"), "mxfp8"),
        (compressed("nvfp4-pack-quantized"), "group_size is 128"),
        (compressed(num_bits=2), "a.weights.num_bits is 2"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        (compressed() | {"transform_config": {"config_groups": {}}}, "transform_config"),
    ],
)
def test_a_config_that_does_not_fit_is_named(config, message):
    with pytest.raises(CheckpointError, match=message):
        quant_config_of(config)


def test_a_config_may_treat_each_module_in_its_own_way():
    names = [f"model.layers.0.mlp.{name}" for name in ("up_proj", "down_proj", "gate_proj", "gate")]
    dynamic = {r"+:.*down": {"bits": 8}, r"-:.*gate_proj": {}}
    mixed = compressed() | {"ignore": ["re:.*gate_proj", "lm_head"]}
    mixed["config_groups"]["b"] = compressed(num_bits=8)["config_groups"]["a"]
    mixed["config_groups"]["b"]["targets"] = [names[1]]
    for config in ({"quant_method": "gptq", "bits": 4, "dynamic": dynamic}, mixed):
        found = [quant_config_of(config).scheme_of(name) for name in [*names, "lm_head"]]
        assert found == [Scheme("int4", 128), Scheme("int8", 128), None, None, None]


@pytest.mark.parametrize(
    ("config", "packed"),
    [
        ({"modules_in_block_to_quantize": [["self_attn.q_proj"], ["mlp.up_proj"]]}, [Q]),
        ({"block_name_to_quantize": "model.layers.1", "lm_head": True}, ["lm_head"]),
        ({"modules_to_not_convert": ["*.self_attn"]}, ["model.layers.0.mlp.down_proj"]),
    ],
)
def test_a_config_may_confine_itself_to_some_modules(config, packed):
    quant_config = quant_config_of({"quant_method": "gptq", "bits": 4, **config})
    names = [Q, "model.layers.0.mlp.down_proj", "lm_head"]
    assert [name for name in names if quant_config.scheme_of(name)] == packed


def test_modelopt_may_name_an_algorithm_for_each_module():
    layers = {Q: {"quant_algo": "W8A16"}, "lm_head": {"quant_algo": "FP8_PB_WO", "group_size": 64}}
    config = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}
    quant_config = quant_config_of(config | {"quantized_layers": layers})
    found = [quant_config.scheme_of(name) for name in (Q, "lm_head", "model.layers.0.mlp.up_proj")]
    assert found == [Scheme("int8", 0), Scheme("fp8", 64, 64), None]


def test_a_key_that_only_the_makers_own_file_has_counts(write):
    folder, _ = write("gptq")
    (folder / "quantize_config.json").write_text('{"bits": 4, "rotation": "random"}')
    assert_refused(folder, "rotation")


def test_a_large_scale_does_not_overflow_in_torch():
    values, scale = torch.full((1, 32), 8), torch.tensor([[30_000.0]]).half()
    values[0, :2] = torch.tensor([10, 6])
    weight = layout.dequantize(Scheme("int4", 32), layout.pack(values, 4), scale, dtype=torch.half)
    assert weight[0, :3].tolist() == [60_000, -60_000, 0]
