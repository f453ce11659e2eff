"""`kgen init`, with and without a model."""

import json
from pathlib import Path

import pytest
from support import assert_refused

from kgen.specs import manifest

LLAMA_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-05,
    "torch_dtype": "bfloat16",
}


def init(kgen, text, *options):
    Path("config.json").write_bytes(text if isinstance(text, bytes) else json.dumps(text).encode())
    return kgen("init", "--model", ".", *options)


def names():
    return [kernel.name for kernel in manifest.load().specs]


def test_the_starter_renders(kgen):
    assert kgen("init", "--target", "A100").exit_code == 0
    assert manifest.load().targets == ("a100",)
    assert "2 written" in kgen("render").stdout


@pytest.mark.parametrize(
    ("name", "text"), [("kgen.toml", "mine"), ("pyproject.toml", "[tool.kgen]")]
)
def test_a_manifest_is_never_overwritten_or_hidden(name, text, kgen, tmp_path):
    Path(name).write_text(text)
    assert_refused(kgen("init"), name, "left alone")
    assert [path.read_text() for path in tmp_path.iterdir()] == [text]


@pytest.mark.parametrize(
    ("ranks", "shapes"),
    [
        (1, [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336), (128256, 4096)]),
        (4, [(1536, 4096), (4096, 1024), (7168, 4096), (4096, 3584), (32064, 4096)]),
        (16, [(512, 4096), (4096, 256), (1792, 4096), (4096, 896), (8016, 4096)]),
    ],
)
def test_llama_8b(ranks, shapes, kgen):
    init(kgen, LLAMA_8B, "--tp", ranks)
    gemms = [kernel.parameters for kernel in manifest.load().specs if "gemm" in kernel.name]
    assert [(gemm.n, gemm.k) for gemm in gemms] == shapes
    add = "add" if ranks == 1 else "none"
    assert [gemm.epilogue for gemm in gemms] == ["none", add, "silu_mul", add, "none"]
    others = [name.split("_")[0] for name in names() if "gemm" not in name]
    assert others == ["rope", "decode", "sampling"]


def test_kernels_for_single_modules_are_asked_for(kgen):
    init(kgen, LLAMA_8B, "--fallbacks")
    assert sorted(names()[8:]) == [
        "fused_add_rmsnorm_h4096_bf16_llama_return",
        "gemm_n128256_k4096_bf16",
        "gemm_n28672_k4096_bf16_silu_mul",
        "gemm_n4096_k14336_bf16",
        "gemm_n4096_k4096_bf16",
        "gemm_n6144_k4096_bf16",
        "rmsnorm_h4096_bf16_llama",
    ]


def test_a_model_whose_layers_cannot_run_whole_gets_them_unasked(kgen):
    result = init(kgen, LLAMA_8B | {"hidden_act": "relu"})
    assert "generate's loop, since" in result.stdout and "act_fn is a ReLU" in result.stdout
    assert "gemm_n28672_k4096_bf16" in names()


def test_missing_keys_mean_what_they_mean_to_transformers(kgen):
    theirs = pytest.importorskip("transformers").AutoConfig.for_model("gemma2", hidden_size=1024)
    init(kgen, {"model_type": "gemma2", "hidden_size": 1024})
    heads = f"h{theirs.num_attention_heads}_kv{theirs.num_key_value_heads}_d{theirs.head_dim}"
    assert {f"sampling_v{theirs.vocab_size}_fp32", f"rope_{heads}_fp32"} < {*names()}


def test_multimodal_gemma_3_gives_its_language_model(kgen):
    text = {"hidden_size": 2560, "intermediate_size": 10240}
    init(kgen, {"model_type": "gemma3", "torch_dtype": "bfloat16", "text_config": text})
    assert names()[0].startswith("gemm_n4096_k2560_bf16") and "weight_offset1" in names()[0]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("\n", "\r\n"),
        ("{", "\ufeff{"),
        ("bfloat16", "BF16"),
        ("bfloat16", "torch.bfloat16"),
        ("torch_dtype", "dtype"),
        ("llama", "LLaMA"),
        ("hidden_size", "Hidden_Size"),
        ("4096", '"4096"'),
        ("{", '{"head_dim": null, "quantization_config": null,'),
    ],
)
def test_other_spellings_mean_the_same(old, new, kgen):
    text, found = json.dumps(LLAMA_8B | {"num_hidden_layers": 1}, indent=2), []
    for each in (text, text.replace(old, new)):
        assert init(kgen, each.encode()).exit_code == 0
        found.append(Path("kgen.toml").read_text())
        Path("kgen.toml").unlink()
    assert found[0] == found[1]


@pytest.mark.parametrize(
    ("document", "options", "words"),
    [
        ({"model_type": "own", "architectures": ["OwnForCausalLM"]}, [], ["OwnForCausalLM"]),
        ({"model_type": "gpt2"}, ["--tp", 2], ["--tp", "gpt2"]),
        (LLAMA_8B | {"model_type": None}, [], ["has no model_type"]),
        (LLAMA_8B, ["--tp", 3], ["--tp 3", "num_attention_heads"]),
        (LLAMA_8B, ["--dtype", "int8"], ["--dtype", "int8"]),
        (LLAMA_8B | {"hidden_size": "wide"}, [], ["hidden_size", "wide"]),
        (LLAMA_8B | {"quantization_config": {"bits": 4}}, [], ["quant_method"]),
        (LLAMA_8B | {"compression_config": {"format": "int-quantized"}}, [], ["quant_method"]),
        (LLAMA_8B | {"num_hidden_layers": 10**9}, [], ["num_hidden_layers"]),
        (b"{,}", [], ["not valid JSON"]),
        (b"[]", [], ["table"]),
    ],
)
def test_a_model_that_cannot_be_read_is_named(document, options, words, kgen):
    assert_refused(init(kgen, document, *options), *words)
    assert not Path("kgen.toml").exists()


def test_a_clone_without_its_weights_is_read_by_its_config(kgen):
    Path("model.safetensors").write_text("version 1\noid sha256:00\nsize 5700000000\n")
    init(kgen, LLAMA_8B | {"quantization_config": {"quant_method": "awq"}})
    assert any(name.startswith("quantized_gemm") for name in names())


def test_a_missing_path_is_named(kgen):
    assert_refused(kgen("init", "--model", "./absent"), "absent", "cannot read")


def test_the_top_levels_dtype_is_that_of_the_whole_model(kgen):
    init(kgen, {"model_type": "gemma3", "dtype": "bfloat16", "text_config": {"dtype": "float32"}})
    assert all("_bf16" in name for name in names())


def test_a_revision_goes_to_the_hub_and_its_error_keeps_its_cause(kgen, monkeypatch):
    def download(repository, name, revision):
        raise LookupError(f"no revision {revision}") from OSError("status 404")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert_refused(
        kgen("init", "--model", "a/b", "--revision", "v9"), "no revision v9", "status 404"
    )
    assert_refused(init(kgen, LLAMA_8B, "--revision", "v9"), "--revision", "is a path")


@pytest.mark.parametrize("model_type", ["mamba2", "xlm-roberta"])
def test_it_reads_what_transformers_saves(model_type, kgen):
    """One has an infinity, which JSON lacks, and the other a hyphen in its name."""
    transformers = pytest.importorskip("transformers")
    transformers.AutoConfig.for_model(model_type, num_hidden_layers=1).save_pretrained(".")
    assert kgen("init", "--model", "config.json").exit_code == 0
    assert any(name.startswith("gemm") for name in names())


def test_a_multimodal_config_need_not_name_its_class(kgen):
    """transformers maps this one to its text model."""
    config = {"model_type": "qwen3_5", "text_config": {"num_hidden_layers": 4}}
    assert "all but its language model" in init(kgen, config).stdout
    assert any(name.startswith("gated_delta_net") for name in names())
