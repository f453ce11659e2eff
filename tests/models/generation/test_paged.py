"""Many sequences of uneven lengths in pages give what transformers' padded batch gives."""

import pytest
import torch
from architectures import CAUSAL, MULTIMODAL
from generating import GREEDY, VARIANTS, EndsAt, assert_same_scores, left_padded, tokens_in_forwards

import kgen
from kgen.patcher.engine.paged import memory, scheduler

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.usefixtures("small_pages")

NEVER = {"eos_token_id": 5000}  # with an EOS, transformers too pads a row that has ended
TEXTS = [range(1, 16), range(40, 43), range(1, 16), range(20, 51)]


@pytest.fixture
def batch(device):
    return left_padded(TEXTS, device) | GREEDY | NEVER


@pytest.fixture
def room_for(monkeypatch):
    """The device has room for so many pages of each kind."""

    def limit(pages):
        def grow(self, model, wanted, least, spare):
            for paging, count in wanted.items():
                self._resize(paging, max(min(count, pages), least.get(paging, 0)))

        monkeypatch.setattr(memory.Memory, "grow", grow)

    return limit


@pytest.mark.parametrize("model_type", CAUSAL)
def test_each_architecture(model_type, pair, device):
    model, patch, plain = pair(model_type, **VARIANTS.get(model_type, {}))
    options = left_padded([range(1, 4), range(20, 36)], device) | GREEDY | {"max_new_tokens": 2}
    assert_same_scores(model, plain, options)
    assert any(name.startswith("prefill_attention") for name in patch.calls)
    assert not patch.fallbacks


@pytest.mark.parametrize("model_type", MULTIMODAL)
def test_text_in_a_multimodal_model(model_type, tiny_multimodal, prompt):
    model = tiny_multimodal(model_type)
    options = prompt | GREEDY | {"max_new_tokens": 2}
    expected, patch = model.generate(**options), kgen.patch(model, strict=True)
    assert torch.equal(model.generate(**options), expected)
    assert any(name.startswith("prefill_attention") for name in patch.calls)


def test_no_padding_and_no_prompt_twice_is_computed_and_finished_rows_leave(pair, batch):
    model, _, plain = pair()
    options = batch | {"stopping_criteria": [EndsAt(32, 35, 33, 32)]}
    with tokens_in_forwards() as sizes:
        assert torch.equal(model.generate(**options), plain.generate(**options))
    assert sizes == [15 + 3 + 31, 4, 2, 1]  # a row leaves once the host has seen its end


def test_a_prefill_in_chunks_within_a_window(pair, batch, monkeypatch):
    monkeypatch.setattr(scheduler, "CHUNK", 20)
    model, _, plain = pair("gemma3_text", **VARIANTS["gemma3_text"])
    with tokens_in_forwards() as sizes:
        assert_same_scores(model, plain, batch | {"max_new_tokens": 3})
    assert sizes == [20, 20, 9, 4, 4]


def test_long_prompts_of_one_length_take_torchs_attention(pair, device, monkeypatch):
    monkeypatch.setattr("kgen.patcher.mixers.paged_attention.LONG_PROMPT", 5)
    model, patch, plain = pair()
    options = left_padded([range(1, 6), range(7, 12)], device) | GREEDY | {"max_new_tokens": 2}
    assert_same_scores(model, plain, options)
    assert [name for name in patch.calls if "prefill" in name or "page_table" in name] != []
    assert [name for name in patch.calls if "prefill" in name] == []


@pytest.mark.parametrize("pages", [100, 3])
@pytest.mark.parametrize("options", [{}, {"repetition_penalty": 1.3, "top_k": 9}])
def test_one_seed_draws_transformers_tokens(pages, options, pair, batch, room_for):
    """Rows that share a prompt part within a page. With three pages, most have to wait."""
    model, _, plain = pair(num_hidden_layers=1)
    room_for(pages)
    results = []
    for each in (model, plain):
        torch.manual_seed(3)
        ends = EndsAt(34, 32, 35, 33)
        given = batch | options | {"do_sample": True, "stopping_criteria": [ends]}
        results.append((each.generate(**given).tolist(), ends.seen))
    assert results[0] == results[1] and results[0][0][0] != results[0][0][2]


def test_pages_are_added_as_rows_grow(pair, batch, monkeypatch):
    monkeypatch.setattr(scheduler, "_FIRST_ROOM", 0)
    monkeypatch.setattr(scheduler, "_TABLE_ROOM", 0)
    monkeypatch.setattr(scheduler, "_SPARE_SHARE", 0)
    model, _, plain = pair(num_hidden_layers=1)
    with tokens_in_forwards() as sizes:
        assert_same_scores(model, plain, batch)
    assert sizes == [49, 4, 4, 4]


def test_a_streamer_and_eos_while_rows_wait(pair, batch, room_for):
    class Streamer(list):
        def put(self, tokens):
            self.append(tokens.tolist())

        def end(self):
            self.append("end")

    model, _, plain = pair(num_hidden_layers=1)
    batch["eos_token_id"] = int(plain.generate(**batch)[0, 32])
    room_for(3)
    streamers = Streamer(), Streamer()
    got = [each.generate(**batch, streamer=s) for each, s in zip((model, plain), streamers)]  # noqa: B905
    assert torch.equal(*got) and streamers[0] == streamers[1]


@pytest.mark.parametrize(
    ("options", "words"),
    [({}, "even one row of 33 tokens"), ({"logits_processor": [lambda _, s: s]}, "processor")],
)
def test_what_cannot_fit_is_refused_and_the_model_still_works(
    options, words, pair, batch, prompt, room_for
):
    model, _, plain = pair(num_hidden_layers=1)
    room_for(2)
    with pytest.raises(torch.OutOfMemoryError, match=words):
        model.generate(**batch | options)
    assert torch.equal(model.generate(**prompt, **GREEDY), plain.generate(**prompt, **GREEDY))


def test_a_row_of_nan_reaches_no_other_nor_the_next_on_its_pages(pair, batch, room_for):
    model, _, plain = pair(num_hidden_layers=1)
    expected = plain.generate(**batch)
    model.model.embed_tokens.weight.data[2] = torch.nan
    assert 2 not in expected[[1, 3]]
    room_for(3)
    assert torch.equal(model.generate(**batch)[[1, 3]], expected[[1, 3]])


@pytest.mark.parametrize("model_type", ["llama", "mistral"])
@pytest.mark.parametrize("change", ["weight", "hook", "rotary", "note"])
def test_what_a_callback_changes_holds_from_the_next_token(model_type, change, pair, batch):
    model, patch, plain = pair(model_type, num_hidden_layers=1, **VARIANTS[model_type])

    def callback(each, ids, scores):
        mlp = each.model.layers[0].mlp
        if ids.shape[1] == 33 and change == "weight":
            mlp.down_proj.weight.data = -3 * mlp.down_proj.weight
        elif ids.shape[1] == 33 and change == "hook":
            mlp.register_forward_hook(lambda module, inputs, output: -output)
        elif ids.shape[1] == 33 and change == "rotary":
            each.model.rotary_emb.inv_freq.data.mul_(3)
        each.note = ids.shape[1]
        seen[each].append(scores[1:])
        return torch.tensor([True, False, False, False], device=ids.device)

    seen = {model: [], plain: []}
    for each in seen:
        last = []
        keep = lambda _, scores, last=last: last.append(scores) or scores  # noqa: E731
        stop = lambda ids, _, each=each, last=last, **__: callback(each, ids, last[-1])  # noqa: E731
        each.generate(**batch, logits_processor=[keep], stopping_criteria=[stop])
    torch.testing.assert_close(*seen.values(), rtol=1e-3, atol=1e-3)
    assert bool(patch.fallbacks) == (change == "hook")


def test_rows_go_on_if_nothing_can_pad_them(pair, batch):
    model, _, plain = pair(num_hidden_layers=1, pad_token_id=None)
    options = batch | {"eos_token_id": None, "stopping_criteria": [EndsAt(32, 34, 33, 32)]}
    assert torch.equal(model.generate(**options), plain.generate(**options))


def test_a_later_call_reuses_the_pages_and_sees_new_weights(pair, prompt, kept_sessions):
    model, _, plain = pair(num_hidden_layers=1)
    for _ in range(3):
        assert_same_scores(model, plain, prompt | GREEDY)
        for each in (model, plain):
            each.model.layers[0].self_attn.v_proj.weight.data.mul_(-1.5)
        prompt = {name: value.flip(0) for name, value in prompt.items()}


@pytest.mark.gpu
def test_rows_wait_for_the_gpus_real_memory(pair, device):
    model, _, _ = pair(num_key_value_heads=4, head_dim=256)
    options = {"input_ids": torch.randint(1, 96, (64, 1000), device=device), **GREEDY}
    expected, total = model.generate(**options), torch.cuda.mem_get_info()[1]
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + 2**29  # half of what all rows' keys and values take
    torch.cuda.set_per_process_memory_fraction(allowed / total)
    try:
        got = model.generate(**options)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert (got == expected).all(1).float().mean() > 0.9  # other tiles may round otherwise


@pytest.mark.slow
@pytest.mark.parametrize("pages", [100, 2])
def test_smollm2_says_the_same(pages, device, room_for):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except OSError:
        pytest.skip(f"cannot download {name}")
    texts = ["The capital of France is", "One, two,", "Water freezes at zero degrees"]
    options = {**tokenizer(texts, padding=True, return_tensors="pt").to(device), **GREEDY}
    options["eos_token_id"] = tokenizer.convert_tokens_to_ids([".", "Ġthree"])
    expected = model.to(device).generate(**options)
    assert len({int((row == tokenizer.pad_token_id).sum()) for row in expected[:, -3:]}) > 1
    kgen.patch(model, strict=True)
    room_for(pages)
    assert torch.equal(model.generate(**options), expected)
    assert "Paris" in tokenizer.decode(expected[0])
