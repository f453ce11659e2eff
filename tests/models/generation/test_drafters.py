"""Assistants and MTP layers give the drafts that transformers' own modules give."""

import copy

import checkpoints
import pytest
import torch
from checkpoints import save
from drafting import HYBRID, always_draft, draft_logits
from generating import VARIANTS, left_padded
from support import assert_passes_ruff

import kgen

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.usefixtures("small_pages", "no_gradients")

GREEDY = {"do_sample": False, "eos_token_id": 5000, "max_new_tokens": 3}
CLOSE = {"rtol": 1e-3, "atol": 1e-3}


@pytest.mark.parametrize(
    ("model_type", "keys"), [("mistral", VARIANTS["mistral"]), ("qwen3_5_text", HYBRID)]
)
def test_an_assistant_takes_drafts_back_and_catches_up(
    model_type, keys, pair, tiny_model, device, monkeypatch
):
    model, patch, plain = pair(num_hidden_layers=1)
    assistant, seen = tiny_model(model_type, **keys), draft_logits(monkeypatch)
    always_draft(monkeypatch, 2, 1, 0, 1)
    options = left_padded([range(1, 15)], device) | GREEDY | {"max_new_tokens": 4}
    got = model.generate(**options, assistant_model=assistant)
    assert torch.equal(got, plain.generate(**options))
    assert patch.checks == {1: 3} and not patch.fallbacks
    drafted = torch.cat([got[:, :14], seen[0].argmax(-1, keepdim=True)], 1)
    texts = (got[:, :14], drafted, got[:, :15], got[:, :17])
    torch.testing.assert_close(seen, [assistant(text).logits[:, -1] for text in texts], **CLOSE)


@pytest.mark.parametrize("options", [{}, {"do_sample": True, "top_k": 0, "temperature": 0.7}])
def test_a_model_accepts_all_drafts_of_its_twin(options, pair, device, monkeypatch):
    model, patch, plain = pair(num_hidden_layers=1)
    always_draft(monkeypatch, 2)
    options = left_padded([[3], range(1, 5)], device) | GREEDY | {"max_new_tokens": 6} | options
    model.generate(**options, assistant_model=plain)
    assert patch.checks == {3: 4}


@pytest.mark.parametrize("oddity", ["another dtype", "NaN logits"])
def test_an_odd_assistant_changes_no_token(oddity, pair, device, monkeypatch):
    model, patch, plain = pair(num_hidden_layers=1)
    assistant = copy.deepcopy(plain).to(torch.bfloat16 if "dtype" in oddity else torch.float32)
    assistant.lm_head.weight[0] *= torch.nan if "NaN" in oddity else 1
    always_draft(monkeypatch, 1)
    options = left_padded([range(1, 5)], device) | GREEDY | {"max_new_tokens": 2}
    for more in ({}, {"do_sample": True, "top_k": 1}):
        got = model.generate(**options | more, assistant_model=assistant)
        assert torch.equal(got, plain.generate(**options))
    assert patch.checks and not patch.fallbacks


def test_an_assistant_without_an_architecture_keeps_transformers_loop(pair, tiny_model, device):
    model, patch, plain = pair(num_hidden_layers=1)
    options = left_padded([range(1, 5)], device) | GREEDY | {"max_new_tokens": 2}
    got = model.generate(**options, assistant_model=tiny_model("gpt_neox"))
    assert torch.equal(got, plain.generate(**options))
    assert any("no architecture describes GPTNeoX" in reason for reason in patch.fallbacks)


def _stored(model, folder):
    """As the makers store them, with a tensor for each expert."""
    from safetensors.torch import load_file

    model.save_pretrained(folder)
    return load_file(folder / "model.safetensors")


def test_qwens_mtp_layer_is_read_from_the_checkpoint(tiny_model, tmp_path, device, monkeypatch):
    plain = tiny_model("qwen3_5_text", **HYBRID)
    one = {"layer_types": ["full_attention"], "num_hidden_layers": 1}
    own, width = tiny_model("qwen3_5_text", **HYBRID | one).model, plain.config.hidden_size
    norms = [
        copy.deepcopy(norm) for norm in (own.layers[0].post_attention_layernorm, plain.model.norm)
    ]
    fc = torch.nn.Linear(2 * width, width, bias=False, device=device)
    parts = {"layers": own.layers, "norm": own.norm, "fc": fc}
    parts |= dict(zip(("pre_fc_norm_embedding", "pre_fc_norm_hidden"), norms, strict=True))
    tensors = torch.nn.ModuleDict(parts).state_dict(prefix="mtp.")
    save(_stored(plain, tmp_path) | {n: t.cpu() for n, t in tensors.items()}, tmp_path)

    def predicted(ids, hidden):
        x = fc(torch.cat([norms[0](plain.model.embed_tokens(ids)), norms[1](hidden)], -1))
        return own(inputs_embeds=x).last_hidden_state

    model, seen = kgen.load(tmp_path, device=device, strict=True), draft_logits(monkeypatch)
    always_draft(monkeypatch, 2, 1, 0, 0, 1)
    options = left_padded([range(1, 15)], device) | GREEDY | {"max_new_tokens": 5}
    got = model.generate(**options, use_mtp=True)
    assert torch.equal(got, plain.generate(**options))
    hidden = plain.model(got).last_hidden_state
    first, *later = (predicted(got[:, 1 : n + 1], hidden[:, :n])[:, -1] for n in (13, 14, 17))
    ids = torch.cat([got[:, 1:14], seen[0].argmax(-1, keepdim=True)], 1)
    second = predicted(ids, torch.cat([hidden[:, :13], first[:, None]], 1))[:, -1]
    torch.testing.assert_close(seen, [*map(plain.lm_head, (first, second, *later))], **CLOSE)


@pytest.mark.parametrize("name", ["glm4_moe", "deepseek_v3"])
def test_mtp_layers_that_transformers_has(name, current_model, tmp_path, device, monkeypatch):
    from transformers.modeling_layers import MtpModel

    stored = _stored(current_model(name, num_hidden_layers=3), tmp_path)
    plain = current_model(name)
    width, last = plain.config.hidden_size, "model.layers.2."
    own = {n: t for n, t in stored.items() if n.startswith(last)}
    own |= {f"{last}{n}.weight": torch.randn(width) for n in ("enorm", "hnorm", "shared_head.norm")}
    own[f"{last}eh_proj.weight"] = torch.randn(width, 2 * width) / 8
    save(_stored(plain, tmp_path) | own, tmp_path)
    plain = type(plain).from_pretrained(tmp_path).to(device)
    plain._keys_to_ignore_on_load_unexpected = [r"model\.layers\.2.*"]
    theirs = MtpModel.from_pretrained(plain).to(device)

    model, seen = copy.deepcopy(plain), draft_logits(monkeypatch)
    always_draft(monkeypatch, 1)
    kgen.patch(model, strict=True)
    options = left_padded([range(1, 7)], device) | GREEDY | {"max_new_tokens": 1}
    got, ids = model.generate(**options, use_mtp=True), options["input_ids"]
    assert torch.equal(got, plain.generate(**options))
    hidden = plain.model(ids[:, :-1]).last_hidden_state
    cache = transformers.cache_utils.MtpCache(config=plain.config.get_mtp_config())
    expected = theirs(ids[:, 1:], hidden, ids[:, 1:] > 0, ids[:, :-1], cache)[1][:, 0]
    torch.testing.assert_close(seen[0], expected, **CLOSE)


def test_a_checkpoint_without_an_mtp_layer_is_named(tiny_model, tmp_path, device):
    tiny_model().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"{tmp_path.name}.*has no layer for multi-token"):
        kgen.load(tmp_path, device=device).generate(**left_padded([[1]], device), use_mtp=True)


@pytest.mark.parametrize("is_clustered", [False, True])
def test_gemmas_assistant_reads_the_targets_caches(
    is_clustered, current_model, device, monkeypatch
):
    plain = current_model("gemma4_text", enable_moe_block=False, sliding_window=32)
    text = plain.config.to_dict() | {"hidden_size": 32, "num_kv_shared_layers": 2}
    text |= {"vocab_size_per_layer_input": 0, "final_logit_softcapping": None}
    keys = {
        "backbone_hidden_size": plain.config.hidden_size,
        "use_ordered_embeddings": is_clustered,
    }
    keys |= {"num_centroids": plain.config.vocab_size // 4, "centroid_intermediate_top_k": 3}
    config = transformers.Gemma4AssistantConfig(text_config=text, **keys)
    assistant = transformers.Gemma4AssistantForCausalLM(config).to(device).eval()
    for parameter in assistant.parameters():
        parameter += torch.randn_like(parameter) * 0.1
    if is_clustered:
        assistant.masked_embedding.token_ordering.copy_(
            torch.randperm(config.text_config.vocab_size)
        )

    model, seen = copy.deepcopy(plain), draft_logits(monkeypatch)
    always_draft(monkeypatch, 2)
    kgen.patch(model, strict=True)
    options = left_padded([range(1, 7)], device) | GREEDY | {"max_new_tokens": 2}
    got = model.generate(**options, assistant_model=assistant)
    assert torch.equal(got, plain.generate(**options))
    for known, drafts in ((6, seen[:2]), (7, seen[2:4])):
        past = plain.model(got[:, : known - 1], return_shared_kv_states=True)
        token, hidden = got[:, known - 1 : known], past.last_hidden_state[:, -1:]
        given = {"position_ids": got.new_full((1, 1), known - 1)}
        for ours in drafts:
            x = torch.cat([plain.model.embed_tokens(token), hidden], -1)
            theirs = assistant(inputs_embeds=x, shared_kv_states=past.shared_kv_states, **given)
            token, hidden, kept = (
                theirs.logits.argmax(-1),
                theirs.last_hidden_state,
                ours.isfinite(),
            )
            torch.testing.assert_close(ours[kept], theirs.logits[0][kept], **CLOSE)
            assert ours.argmax() == token and (kept.sum() == 12 if is_clustered else kept.all())


def test_a_vendored_folder_drafts_in_every_way(
    tiny_model, request, vendored, tmp_path, device, monkeypatch
):
    monkeypatch.setattr("kgen.patcher.mixers.paged_kv.PAGE_SIZE", 128)  # as in the folder's copy
    command = request.getfixturevalue("kgen")
    plain, assistant = tiny_model("qwen3_5_text", **HYBRID), tiny_model(num_hidden_layers=1)
    width, last = plain.config.hidden_size, "model.layers.1."
    stored = _stored(plain, tmp_path / "model")
    own = {n.replace(last, "mtp.layers.0."): t.clone() for n, t in stored.items() if last in n}
    own |= {
        f"mtp.{n}.weight": torch.randn(width)
        for n in ("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding")
    }
    save(stored | own | {"mtp.fc.weight": torch.randn(width, 2 * width)}, tmp_path / "model")
    assistant.config.save_pretrained("assistant")
    found = command("init", "--model", "model", "--assistant", "assistant")
    assert found.exit_code == command("render").exit_code == 0
    assert_passes_ruff(tmp_path / "generated")
    model = vendored().load("model", device=device, patched=False)
    patch = vendored().patch(model, strict=True)
    monkeypatch.setattr("generated.model.engine.speculation.length.DraftLength.next", lambda _: 1)
    options = left_padded([[5, 9, 5]], device) | GREEDY | {"max_new_tokens": 1}
    for way in ({"use_mtp": True}, {"assistant_model": assistant}, {"prompt_lookup_num_tokens": 1}):
        assert torch.equal(model.generate(**options, **way), plain.generate(**options))
    assert patch.checks == {1: 3}


def test_a_quantized_mixtures_mtp_layer(tiny_model, tmp_path, device, monkeypatch):
    from safetensors.torch import load_file

    keys = HYBRID | {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 64}
    keys |= {"shared_expert_intermediate_size": 64, "layer_types": ["full_attention"]}
    plain = tiny_model("qwen3_5_moe_text", torch.bfloat16, **keys, num_hidden_layers=1).cpu()
    folders, seen = (
        checkpoints.write(plain, tmp_path, *checkpoints.fp8()),
        draft_logits(monkeypatch),
    )
    always_draft(monkeypatch, 1)
    width, options = plain.config.hidden_size, left_padded([[5, 9]], device)
    fusion = {f"mtp.pre_fc_norm_{n}.weight": torch.randn(width) for n in ("hidden", "embedding")}
    fusion["mtp.fc.weight"] = torch.randn(width, 2 * width) / 16
    for folder in folders:  # the quantized one, and its twin in 16 bits
        stored = {n: t for path in folder.glob("*.safetensors") for n, t in load_file(path).items()}
        own = {
            n.replace("model.", "mtp."): t.clone() for n, t in stored.items() if "embed" not in n
        }
        save(stored | own | fusion, folder)
        model = kgen.load(folder, device=device, patched=False)
        with kgen.patch(model, strict=True) as patch:
            model.generate(**options, max_new_tokens=1, use_mtp=True)
        assert any("fp8" in name for name in patch.calls) == (folder == folders[0])
    torch.testing.assert_close(*seen, rtol=0.05, atol=0.1)
