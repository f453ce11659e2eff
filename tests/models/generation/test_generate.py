"""`generate` on a patched model gives what transformers' own loop gives."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from architectures import CAUSAL, MULTIMODAL
from generating import (
    EVERYTHING,
    GREEDY,
    VARIANTS,
    WINDOWS,
    assert_same_cache,
    assert_same_output,
    cache_of,
    step_count,
    with_cache,
)
from torch.overrides import TorchFunctionMode

import kgen
from kgen.patcher.engine import session, store

transformers = pytest.importorskip("transformers")


class Operations(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        self.names.add(function.__name__)
        return function(*arguments, **keywords or {})


@pytest.fixture
def operations_in_steps(monkeypatch):
    seen, run = Operations(), session.Session._forward

    def watched(*arguments):
        with seen:
            return run(*arguments)

    monkeypatch.setattr(session.Session, "_forward", watched)
    return seen.names


@pytest.mark.parametrize("model_type", CAUSAL)
def test_each_architecture_gives_transformers_tokens(model_type, pair, prompt, operations_in_steps):
    model, patch, plain = pair(model_type, **VARIANTS.get(model_type, {}))
    options = prompt | GREEDY | EVERYTHING
    assert_same_output(model.generate(**options), plain.generate(**options))
    assert step_count(patch) == 3 and not patch.fallbacks
    assert "embedding" in operations_in_steps
    assert not operations_in_steps & {"linear", "scaled_dot_product_attention", "rsqrt", "topk"}
    assert not operations_in_steps & {"grouped_mm", "_grouped_mm", "bmm"}


@pytest.mark.parametrize(
    "model_type", [name for name in CAUSAL if name not in ("gemma2", "ministral3")]
)
def test_a_plain_prompt_needs_no_forward(model_type, pair, prompt, kept_sessions):
    """On a GPU, the second call captures it and the third replays it."""
    model, patch, plain = pair(model_type, **VARIANTS.get(model_type, {}))
    for tokens in (4, 3, 1) if model.device.type == "cuda" or model_type == "llama" else (4,):
        options = {"input_ids": prompt["input_ids"][:, -tokens:] + 1, **GREEDY, **EVERYTHING}
        assert_same_output(model.generate(**options), plain.generate(**options))
    norms = sum(
        n for name, n in patch.calls.items() if name.startswith("rms") and "add" not in name
    )
    assert norms == sum(n for name, n in patch.calls.items() if name.startswith("moe"))
    assert not patch.fallbacks


@pytest.mark.parametrize("model_type", MULTIMODAL)
def test_a_multimodal_model_takes_the_loop_too(model_type, tiny_multimodal, prompt):
    model = tiny_multimodal(model_type)
    options = prompt | GREEDY | EVERYTHING
    expected = model.generate(**options)
    patch = kgen.patch(model)
    assert_same_output(model.generate(**options), expected)
    assert step_count(patch) == 3 and not patch.fallbacks


@pytest.mark.parametrize("model_type", ["qwen2_5_vl", "qwen3_vl"])
def test_text_after_an_image_goes_on_from_its_positions(model_type, tiny_multimodal, device):
    model = tiny_multimodal(model_type)
    ids = torch.tensor([[5, 91, *[90] * 4, 92, 7]], device=device)
    image = {
        "pixel_values": torch.randn(16, 3 * 2 * 2 * 2, device=device),
        "image_grid_thw": torch.tensor([[1, 4, 4]], device=device),
        "mm_token_type_ids": (ids == 90).int(),
    }
    options = {"input_ids": ids} | image | GREEDY | EVERYTHING
    expected = model.generate(**options)
    patch = kgen.patch(model)
    assert_same_output(model.generate(**options), expected)
    assert step_count(patch) == 3 and model.model.rope_deltas.item() < 0


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        (
            "llama",
            {
                "rope_parameters": {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0},
                "max_position_embeddings": 7,
            },
        ),
        *(
            (
                name,
                {
                    "max_position_embeddings": 28,
                    "original_max_position_embeddings": 7,
                    "rope_parameters": {
                        "rope_type": "longrope",
                        "rope_theta": 100.0,
                        "factor": 4.0,
                        "original_max_position_embeddings": 7,
                        "short_factor": [1.0] * 16,
                        "long_factor": [3.0] * 16,
                    },
                },
            )
            for name in ("llama", "phi3")
        ),
    ],
)
def test_frequencies_that_change_with_the_length(model_type, options, pair, prompt):
    model, patch, plain = pair(model_type, hidden_size=128, **options)
    options = prompt | GREEDY | EVERYTHING | {"max_new_tokens": 6}
    got, expected = model.generate(**options), plain.generate(**options)
    # In transformers 5.17, Phi-3 drops its cache at the switch, and never reads the prompt again.
    has_dropped = model_type == "phi3" and patch.fallbacks.total() == 1
    assert step_count(patch) >= (2 if has_dropped else 3)
    assert torch.equal(got.sequences, expected.sequences)
    torch.testing.assert_close(got.logits, expected.logits, rtol=1e-3, atol=1e-3)


def test_a_context_outgrows_its_cache_and_its_tables(pair, prompt, monkeypatch):
    monkeypatch.setattr(store, "_FEWEST_STEPS", 3)
    monkeypatch.setattr(store, "_SPARE_SHARE", 1e-6)
    monkeypatch.setattr(session, "_STEPS", 2)
    model, patch, plain = pair("gemma3_text", **WINDOWS | {"sliding_window": 9})
    options = prompt | GREEDY | EVERYTHING | {"max_new_tokens": 10}
    assert_same_output(model.generate(**options), plain.generate(**options))
    assert step_count(patch) == 9


@pytest.mark.parametrize(
    "options",
    [
        {"top_k": 0},
        {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "min_p": 0.05},
        {"top_p": 0.5, "repetition_penalty": 1.3, "num_return_sequences": 2},
        {"top_k": 5, "typical_p": 0.9},
        {"top_p": 0.9, "return_dict_in_generate": True, "output_scores": True},
    ],
)
def test_one_seed_draws_transformers_tokens(options, pair, prompt):
    model, patch, plain = pair()
    results = []
    for each in (model, plain):
        torch.manual_seed(3)
        results.append(each.generate(**prompt, **options, do_sample=True, max_new_tokens=4))
        results.append(torch.rand(1, device=each.device))  # and has drawn as many numbers
    compare = assert_same_output if "output_scores" in options else torch.testing.assert_close
    compare(results[0], results[2])
    assert results[1] == results[3] and step_count(patch) == 3


class Recorder(transformers.generation.BaseStreamer, transformers.StoppingCriteria):
    def __init__(self, last_length=None):
        self.events, self._last_length = [], last_length

    def put(self, value):
        self.events.append(("put", value.tolist(), value.device.type))

    def end(self):
        self.events.append("end")

    def process(self, input_ids, scores):
        self.events.append(("process", input_ids.tolist(), scores.dtype))
        return scores.roll(1, -1)

    def __call__(self, input_ids, scores, **_):
        self.events.append(("judge", input_ids.tolist()))
        return input_ids.new_full((len(input_ids),), input_ids.shape[1] == self._last_length).bool()


@pytest.mark.parametrize("end", ["eos", "criterion"])
def test_callbacks_see_the_same_calls_and_none_past_the_end(end, pair, prompt):
    model, patch, plain = pair("mistral", sliding_window=4)

    def generate(each, recorder, **options):
        callbacks = {"streamer": recorder, "logits_processor": [recorder.process]}
        options = prompt | GREEDY | EVERYTHING | {"max_new_tokens": 7} | options
        return each.generate(**options, **callbacks, stopping_criteria=[recorder])

    free = generate(plain, Recorder()).sequences
    options = {"eos_token_id": [int(free[0, 6]), int(free[1, 8])]} if end == "eos" else {}
    ours, theirs = (Recorder(8 if end == "criterion" else None) for _ in range(2))
    got, expected = generate(model, ours, **options), generate(plain, theirs, **options)
    assert got.sequences.shape[1] < 12 and not patch.fallbacks
    assert_same_output(got, expected)
    assert ours.events == theirs.events


def test_eos_waits_for_the_minimum_length(pair, prompt):
    model, _, plain = pair()
    first = plain.generate(**prompt, **GREEDY)[:, 5].tolist()
    options = prompt | GREEDY | {"eos_token_id": [*first, 5000], "min_new_tokens": 2}
    assert torch.equal(model.generate(**options), plain.generate(**options))


def test_stop_strings_still_get_their_tokenizer(pair, prompt):
    from tokenizers import Tokenizer, decoders, models

    vocabulary = {chr(32 + token): token for token in range(96)}
    characters = Tokenizer(models.BPE(vocabulary, []))
    characters.decoder = decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=characters)
    model, patch, plain = pair()
    options = {"input_ids": prompt["input_ids"][1:], **GREEDY}
    stop = chr(32 + int(plain.generate(**options)[0, 6]))
    options |= {"stop_strings": [stop], "tokenizer": tokenizer}
    got = model.generate(**options)
    assert torch.equal(got, plain.generate(**options)) and got.shape[1] <= 7 and not patch.fallbacks


def test_a_conversation_goes_on_from_its_cache(pair, prompt):
    model, patch, plain = pair("gemma3_text", **WINDOWS)
    results = []
    for each in (model, plain):
        cache, ids = transformers.DynamicCache(config=each.config), prompt["input_ids"]
        for _turn in range(2):
            mask = torch.ones_like(ids)
            mask[0, :2] = 0
            answer = each.generate(ids, attention_mask=mask, **GREEDY, **with_cache(cache))
            ids = torch.cat([answer, ids[:, -2:]], dim=1)
        results.append((ids, cache))
    assert torch.equal(results[0][0], results[1][0]) and step_count(patch) == 6
    assert_same_cache(results[0][1], results[1][1])


def test_embeddings_in_place_of_tokens(pair, prompt):
    model, patch, plain = pair()
    embeddings = plain.model.embed_tokens(prompt.pop("input_ids")).detach()
    options = prompt | GREEDY | EVERYTHING | {"inputs_embeds": embeddings}
    assert_same_output(model.generate(**options), plain.generate(**options))
    assert step_count(patch) == 3


def test_later_calls_meet_no_stale_graph(pair, prompt, kept_sessions):
    model, patch, plain = pair()

    def check(**options):
        options = (options or prompt) | GREEDY | EVERYTHING
        assert_same_output(got := model.generate(**options), plain.generate(**options))
        return got

    with torch.inference_mode():
        check()
    first = check()
    kept = copy.deepcopy(cache_of(first))
    check(input_ids=prompt["input_ids"].flip(0)[:, 2:])
    assert_same_cache(cache_of(first), kept)
    check(input_ids=prompt["input_ids"][1:])
    for assign in (False, True):
        other = {name: value * 0.9 for name, value in plain.state_dict().items()}
        for each in (model, plain):
            each.load_state_dict(copy.deepcopy(other), assign=assign)
        check(input_ids=prompt["input_ids"][1:])
    assert not patch.fallbacks


@pytest.mark.gpu
def test_calls_that_each_capture_a_graph_do_not_pile_up_memory(pair, prompt):
    model, _, _ = pair()
    reserved = []
    for _ in range(8):
        model.generate(**prompt, **GREEDY)
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] == reserved[2]


def test_two_threads_generate_at_once(pair, prompt, device):
    if device == "cpu":
        pytest.skip("Triton's interpreter runs one kernel at a time")
    model, _, plain = pair()
    prompts = [prompt["input_ids"][:, start:] for start in (2, 3, 4)] * 4
    options = GREEDY | {"max_new_tokens": 12}
    with ThreadPoolExecutor(3) as pool:
        got = list(pool.map(lambda ids: model.generate(ids, **options), prompts))
    torch.testing.assert_close(got, [plain.generate(ids, **options) for ids in prompts])


def test_an_interrupt_leaves_the_model_and_its_cache_whole(pair, prompt):
    def interrupt(input_ids, scores):
        if input_ids.shape[1] == 7:
            raise KeyboardInterrupt
        return scores

    model, _, plain = pair()
    caches = [transformers.DynamicCache(config=model.config) for _ in range(2)]
    for each, cache in zip((model, plain), caches, strict=True):
        with pytest.raises(KeyboardInterrupt):
            each.generate(**prompt, **GREEDY, **with_cache(cache), logits_processor=[interrupt])
    assert_same_cache(*caches)
    assert torch.equal(model.generate(**prompt, **GREEDY), plain.generate(**prompt, **GREEDY))


def test_logits_that_are_nan_cannot_be_drawn_from(pair, prompt):
    model, _, _ = pair()
    with pytest.raises(RuntimeError, match="NaN"):
        model.generate(**prompt, do_sample=True, logits_processor=[lambda _, x: x * torch.nan])


def hook_on(path):
    def change(model):
        model.get_submodule(path).register_forward_hook(lambda module, inputs, output: None)

    return change


@pytest.mark.parametrize(
    ("change", "options", "reason"),
    [
        (None, {"num_beams": 2}, "beam search"),
        (None, {"assistant_early_exit": 1, "rows": 1}, "assistant_early_exit"),
        (None, {"use_cache": False}, "DynamicCache"),
        (None, {"cache_implementation": "static", "disable_compile": True}, "DynamicCache"),
        (None, {"output_hidden_states": True}, "hidden states"),
        (lambda model: setattr(model.model.embed_tokens, "max_norm", 0.5), {}, "its own weights"),
        (hook_on(""), {}, "hook"),
        (hook_on("model.embed_tokens"), {}, "hook"),
        (hook_on("model.layers.1"), {}, "hook"),
        (lambda model: model.model.layers.pop(1), {"use_cache": False}, "DynamicCache"),
        (lambda model: setattr(model.config, "num_hidden_layers", 1), {}, "added or removed"),
        (lambda model: setattr(model.model.layers[0].self_attn, "scaling", 1.0), {}, "scaling"),
        (lambda model: model.double(), {}, "float64"),
    ],
)
def test_what_the_loop_cannot_serve_is_counted(change, options, reason, pair, prompt):
    model, patch, plain = pair()
    options = prompt | GREEDY | options | {"max_new_tokens": 2}
    if options.pop("rows", None):
        options |= {name: value[1:] for name, value in prompt.items()}
    for each in (model, plain) if change else ():
        change(each)
    assert torch.equal(model.generate(**options), plain.generate(**options))
    assert step_count(patch) == 0 and any(reason in each for each in patch.fallbacks)


def test_hooks_that_transformers_left_behind_do_not_stop_the_loop(pair, prompt):
    model, patch, _ = pair()
    with torch.no_grad():
        assert len(model(**prompt, output_hidden_states=True).hidden_states) == 3
    model.generate(**prompt, **GREEDY)
    assert step_count(patch) == 3 and not patch.fallbacks


def test_a_replaced_rope_function_is_used(pair, prompt, monkeypatch):
    model, patch, plain = pair()
    modeling = transformers.models.llama.modeling_llama
    monkeypatch.setattr(modeling, "apply_rotary_pos_emb", lambda q, k, *_: (q, k))
    options = prompt | GREEDY | EVERYTHING
    assert_same_output(model.generate(**options), plain.generate(**options))
    assert "apply_rotary_pos_emb was replaced" in patch.fallbacks


def test_another_architecture_keeps_its_loop(prompt, device):
    config = transformers.GPT2Config(vocab_size=96, n_embd=32, n_layer=1, n_head=2, pad_token_id=0)
    model = transformers.GPT2LMHeadModel(config).to(device).eval()
    expected = model.generate(**prompt, **GREEDY)
    patch = kgen.patch(model)
    assert torch.equal(model.generate(**prompt, **GREEDY), expected)
    assert list(patch.fallbacks) == [patch.left["generate"]] and patch.calls


def test_copies_undo_and_del(pair, prompt):
    model, patch, plain = pair()
    expected = plain.generate(**prompt, **GREEDY)
    twin = copy.deepcopy(model)
    for parameter in model.parameters():
        parameter.data.zero_()

    gc.disable()  # not even the first call, which probes the model, may leave it in a cycle
    try:
        assert torch.equal(twin.generate(**prompt, **GREEDY), expected) and step_count(patch) == 3
        assert vars(pickle.loads(pickle.dumps(twin))).keys() == vars(plain).keys()
        weight = weakref.ref(twin.lm_head.weight)
        del twin
        assert weight() is None
    finally:
        gc.enable()
    patch.undo()
    assert vars(model).keys() == vars(plain).keys()


@pytest.mark.gpu
@pytest.mark.parametrize("model_type", ["llama", "qwen3", "gemma3_text", "olmo2", "glm4"])
def test_bfloat16_logits_are_as_near_float64_as_transformers_own(model_type, tiny_model, prompt):
    model = tiny_model(model_type, torch.bfloat16, hidden_size=256, intermediate_size=512)
    options = prompt | EVERYTHING | {"max_new_tokens": 24, "do_sample": False}

    def forced(input_ids, scores):
        return torch.zeros_like(scores).index_fill(
            1, input_ids.new_tensor([input_ids.shape[1] + 3]), 1
        )

    def logits(each):
        return torch.stack(each.generate(**options, logits_processor=[forced]).logits)

    truth, theirs = logits(copy.deepcopy(model).double()), logits(model)
    patch = kgen.patch(model)
    assert (logits(model) - truth).norm() <= 1.5 * (theirs - truth).norm()
    assert step_count(patch) == 23


@pytest.mark.slow
def test_smollm2_says_the_same(device):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except OSError:
        pytest.skip(f"cannot download {name}")
    texts = ["The capital of France is", "One, two,"]
    options = {**tokenizer(texts, padding=True, return_tensors="pt").to(device), **GREEDY}
    expected = model.to(device).generate(**options)
    patch = kgen.patch(model, strict=True)
    assert torch.equal(model.generate(**options), expected) and step_count(patch, layers=30) == 3
    assert "Paris" in tokenizer.decode(expected[0])
