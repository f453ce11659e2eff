"""`kgen.load` finds the files and the settings that `from_pretrained` finds."""

import json
import shutil

import pytest
import torch

import kgen as library
from kgen.patcher.quantized.modules import PackedLinear
from kgen.planner import building, config

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.usefixtures("no_gradients")

import checkpoints  # noqa: E402
from checkpoints import edit_config, load_file  # noqa: E402

theirs = transformers.AutoModelForCausalLM.from_pretrained


def ours(source, **options):
    return library.load(source, device="cpu", patched=False, **options)


def logits(model):
    return model(torch.tensor([[5, 9, 2, 7]], device=model.device)).logits.cpu()


@pytest.fixture
def write(tiny_model, tmp_path):
    """The folders of a quantized checkpoint, and of a plain one with the same weights."""

    def both(model_type="llama", chosen=checkpoints.is_projection, **options):
        model = tiny_model(model_type, torch.float16, num_hidden_layers=1, **options).cpu()
        return checkpoints.write(model, tmp_path, *checkpoints.fp8(None), chosen)

    return both


def add_lora(base, *folders, **options):
    peft = pytest.importorskip("peft")
    options = {"target_modules": ["q_proj", "down_proj"], "init_lora_weights": False, **options}
    adapted = peft.get_peft_model(theirs(base), peft.LoraConfig(r=2, **options))
    for folder in folders:
        adapted.save_pretrained(folder)


@pytest.mark.parametrize("place", ["twin", "adapter"])
def test_an_adapter_is_loaded_from_beside_the_weights_or_with_its_base(place, write, tmp_path):
    _, base = write()
    without = logits(theirs(base))
    add_lora(base, tmp_path / place)
    got = logits(ours(tmp_path / place))
    assert torch.equal(got, logits(theirs(tmp_path / place))) and not torch.equal(got, without)
    assert config.read(str(tmp_path / place)).raw == config.read(str(base)).raw


def test_a_lora_runs_on_packed_weights_and_is_saved(write, tmp_path, launches):
    folder, twin = write()
    add_lora(twin, folder, twin)
    model = library.load(folder)
    assert type(model.model.layers[0].mlp.down_proj.base_layer) is PackedLinear
    torch.testing.assert_close(logits(model), logits(theirs(twin)), rtol=1e-2, atol=1e-2)
    assert launches["quantized_gemm"]
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(ours(tmp_path / "saved")), logits(ours(folder)))


@pytest.mark.parametrize(
    ("options", "word"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"modules_to_save": ["o_proj"]}, "o_proj"),
    ],
)
def test_an_adapter_that_needs_plain_weights_is_refused(options, word, write):
    folder, twin = write()
    add_lora(twin, folder, **options)
    with pytest.raises(library.KgenError, match=word):
        ours(folder)


def test_an_adapter_is_never_left_out_in_whole_or_in_part(write, monkeypatch):
    _, folder = write()
    add_lora(folder, folder)
    path = folder / "adapter_model.safetensors"
    tensors = {name: each.clone() for name, each in load_file(path).items()}
    stray = next(iter(tensors)).replace("layers.0", "layers.1")
    for changed, word in [
        (dict(list(tensors.items())[1:]), "lacks"),
        (tensors | {stray: torch.ones(1)}, "no place"),
    ]:
        checkpoints.save_file(changed, path)
        with pytest.raises(library.KgenError, match=word):
            ours(folder)
    path.rename(path.with_suffix(".bin"))
    with pytest.raises(library.KgenError, match="no pickle"):
        ours(folder)
    monkeypatch.setattr("kgen.patcher.hf.checkpoints.adapter.is_peft_available", lambda: False)
    with pytest.raises(library.KgenError, match="needs peft"):
        ours(folder)


@pytest.mark.parametrize("has_own_file", [False, True])
def test_generation_settings_come_from_config_json_unless_they_have_a_file(has_own_file, write):
    folders = write()
    for folder in folders:
        edit_config(folder, top_k=3, do_sample=True, bad_words_ids=[[4]])
        if not has_own_file:
            (folder / "generation_config.json").unlink()
    expected = theirs(folders[1]).generation_config
    assert (expected.top_k == 3) != has_own_file
    assert [ours(folder).generation_config for folder in folders] == [expected] * 2


@pytest.mark.parametrize("is_packed", [False, True])
def test_a_stored_head_stays_though_the_config_ties_it(is_packed, write):
    ends = ("_proj", "lm_head") if is_packed else "_proj"
    folder, twin = write(chosen=lambda module: module.endswith(ends))
    expected = logits(theirs(twin))
    for each in (folder, twin):
        edit_config(each, tie_word_embeddings=True)
        model = ours(each)
        model.init_weights()
        assert torch.equal(logits(model), expected)


def test_without_a_dtype_in_the_config_the_weights_decide(write):
    for folder in write():
        edit_config(folder, dtype=None)
        assert ours(folder).dtype == torch.float16
        assert config.read(str(folder)).dtype == "float16"


def test_the_config_may_name_the_file_of_the_weights(write):
    _, folder = write()
    expected = logits(theirs(folder))
    shutil.copy(folder / "model.safetensors", folder / "newer.safetensors")
    checkpoints.save({}, folder)
    edit_config(folder, transformers_weights="newer.safetensors")
    assert torch.equal(logits(ours(folder)), expected)


def test_mistral_with_layer_types_is_the_class_that_transformers_picks(write):
    _, folder = write("mistral", sliding_window=2)
    edit_config(folder, layer_types=["full_attention"])
    assert torch.equal(logits(ours(folder)), logits(theirs(folder)))
    assert type(building.build(config.read(str(folder)), "meta")) is type(theirs(folder))


def test_only_a_head_for_another_task_or_a_retired_buffer_may_be_left_over(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    bert = transformers.BertConfig(vocab_size=16, num_hidden_layers=2, **sizes)
    transformers.BertForPreTraining(bert).save_pretrained(tmp_path)
    edit_config(tmp_path, architectures=["BertForMaskedLM"])
    mask = {"bert.encoder.layer.0.attention.masked_bias": torch.tensor(-1e4)}
    checkpoints.save(load_file(tmp_path / "model.safetensors") | mask, tmp_path)
    expected = logits(transformers.BertForMaskedLM.from_pretrained(tmp_path))
    assert torch.equal(logits(ours(tmp_path)), expected)
    edit_config(tmp_path, num_hidden_layers=1)
    with pytest.raises(library.KgenError, match=r"layer\.1\..* no place"):
        ours(tmp_path)


def test_all_files_come_from_one_commit_though_the_branch_moves(tiny_model, tmp_path, monkeypatch):
    from huggingface_hub.errors import EntryNotFoundError

    old, new = (tmp_path / "snapshots" / (digit * 40) for digit in "12")
    model = tiny_model().cpu()
    model.save_pretrained(old, max_shard_size="100KB")
    expected, branch = logits(model), iter([old])
    for parameter in model.parameters():
        parameter.mul_(2)
    model.save_pretrained(new, max_shard_size="100KB")

    def download(repository, name, revision):
        commit = next(branch, new) if revision in (None, "main") else old.with_name(revision)
        if not (commit / name).exists():
            raise EntryNotFoundError(name)
        return str(commit / name)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert torch.equal(logits(ours("someone/model")), expected)


@pytest.mark.parametrize("model_type", ["llama", "mixtral"])
def test_a_plain_model_saves_the_tensors_that_it_was_loaded_from(model_type, write, tmp_path):
    _, folder = write(model_type)
    edit_config(folder, tie_word_embeddings=True)  # though it has a head of its own
    ours(folder).save_pretrained(tmp_path / "saved")
    saved, stored = (load_file(each / "model.safetensors") for each in (tmp_path / "saved", folder))
    torch.testing.assert_close(saved, stored, rtol=0, atol=0)


def test_scales_of_the_cache_are_not_lost_by_saving(write, tmp_path):
    _, folder = write()
    scale = {"model.layers.0.self_attn.k_proj.k_scale": torch.tensor(0.5)}
    checkpoints.save(load_file(folder / "model.safetensors") | scale, folder)
    with pytest.raises(library.KgenError, match="k_scale has no place"):
        ours(folder)
    stated = {"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}
    (folder / "hf_quant_config.json").write_text(json.dumps(stated))
    with pytest.raises(ValueError, match="copy the checkpoint"):
        ours(folder).save_pretrained(tmp_path / "saved")


def test_a_pickled_model_keeps_its_packed_weights(write, tmp_path):
    model = ours(write()[0])
    torch.save(model, tmp_path / "model.pt")
    assert torch.equal(logits(torch.load(tmp_path / "model.pt", weights_only=False)), logits(model))
