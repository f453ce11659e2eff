"""Qwen3.5, its mixtures and Qwen3-Next, whose layers have attention or a gated delta net."""

import copy
import json
from pathlib import Path

import pytest
import torch
from architectures import HYBRID
from generating import EVERYTHING, GREEDY, cache_of, left_padded, transformers, with_cache
from ranks import run_ranks
from torch.overrides import TorchFunctionMode

import kgen as library
from kgen.patcher.engine import session, store
from kgen.planner import building, config

pytestmark = pytest.mark.usefixtures("no_gradients")

ROPE = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.25}
SIZES = {
    "layer_types": ["linear_attention", "full_attention"],
    "intermediate_size": 64,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 16,
    "rope_parameters": ROPE | {"mrope_section": [2, 1, 1]},
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}
EXPERTS |= {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 16}
OPTIONS = {
    "qwen3_5_text": SIZES,
    "qwen3_5_moe_text": SIZES | EXPERTS,
    "qwen3_next": SIZES | EXPERTS | {"rope_parameters": ROPE, "linear_num_key_heads": 2},
}
OPTIONS["qwen3_next"]["linear_num_value_heads"] = 4


@pytest.fixture
def pair(tiny_model):
    def build(model_type="qwen3_5_text", **options):
        model = tiny_model(model_type, **OPTIONS[model_type] | options)
        plain = copy.deepcopy(model)
        return model, library.patch(model, strict=True), plain

    return build


@pytest.fixture
def ids(device):
    return torch.tensor([[0, 0, 5, 9, 12], [7, 11, 3, 8, 4]], device=device)


def held(cache):
    """What a padding token attends to is not defined, so the first two keys are left out."""
    states = [
        (layer.keys[:, :, 2:], layer.values[:, :, 2:])
        if hasattr(layer, "keys")
        else (layer.conv_states, layer.recurrent_states, layer.has_previous_state)
        for layer in cache.layers
    ]
    return int(cache.get_seq_length()), states


def assert_close(got, expected):
    torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-3)


def assert_same(got, expected):
    assert torch.equal(got.sequences, expected.sequences)
    assert_close(got.logits, expected.logits)
    assert_close(held(cache_of(got)), held(cache_of(expected)))


def steps(patch):
    return sum(n for name, n in patch.calls.items() if name.startswith("decode_attention"))


@pytest.mark.parametrize("model_type", HYBRID)
def test_a_padded_batch_and_its_second_turn(model_type, pair, ids, monkeypatch):
    operations, forward = set(), session.Session._forward

    class Operations(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            operations.add(function.__name__)
            return function(*arguments, **keywords or {})

    def watched(*arguments):
        with Operations():
            return forward(*arguments)

    def converse(model):
        options = GREEDY | EVERYTHING | with_cache(transformers.DynamicCache(config=model.config))
        past = model.generate(ids, attention_mask=ids != 0, **options | {"max_new_tokens": 2})
        both = torch.cat([past.sequences, ids[:, 1:4]], dim=1)
        return model.generate(both, attention_mask=both != 0, **options | {"max_new_tokens": 3})

    monkeypatch.setattr(session.Session, "_forward", watched)
    model, patch, plain = pair(model_type)
    assert_same(converse(model), converse(plain))
    assert steps(patch) == 3 and "embedding" in operations
    assert not operations & {"linear", "conv1d", "scaled_dot_product_attention", "rsqrt", "sigmoid"}


def test_short_prompts_go_into_a_state_that_an_earlier_call_has_used(pair, ids, monkeypatch):
    monkeypatch.setattr(store, "_KEPT_SHARE", 100)
    model, patch, plain = pair()
    for tokens in (5, 1, 2, 3):
        options = {"input_ids": ids[1:, :tokens], **EVERYTHING, "max_new_tokens": 2}
        assert_same(model.generate(**options), plain.generate(**options))
    assert not any(name.startswith("rmsnorm") for name in patch.calls)  # no forward of its own ran


def test_a_step_past_the_end_is_taken_back(pair, ids):
    model, patch, plain = pair()
    end = int(plain.generate(ids[1:], max_new_tokens=2)[0, -1])
    options = {"input_ids": ids[1:], **EVERYTHING, "max_new_tokens": 9, "eos_token_id": end}
    assert_same(model.generate(**options), plain.generate(**options))
    assert steps(patch) == 2


@pytest.mark.parametrize("where", ["prefill", "step", "giving back"])
def test_a_passed_in_cache_is_whole_after_memory_ran_out(where, pair, ids, monkeypatch):
    from kgen.patcher.hf.attention import cache as keys
    from kgen.patcher.layer import Layer

    def fail_for_attention(function):
        def failing(layer, *arguments, in_place=False):
            if not in_place and getattr(getattr(layer, "mixer", None), "kind", "") != "recurrent":
                raise torch.OutOfMemoryError("injected")
            return function(layer, *arguments, **{"in_place": True} if in_place else {})

        return failing

    model, _, plain = pair()
    caches = [transformers.DynamicCache(config=model.config) for _ in range(2)]
    for cache in caches:
        plain(ids[:, :3], **with_cache(cache))
    owner, name, tokens = {
        "prefill": (Layer, "finish", 0),
        "step": (Layer, "forward", 1),
        "giving back": (keys, "give_back", 2),
    }[where]
    options = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    monkeypatch.setattr(owner, name, fail_for_attention(getattr(owner, name)))
    try:
        model.generate(**options, **with_cache(caches[0]), max_new_tokens=2)
    except torch.OutOfMemoryError:
        assert where != "giving back"
    if tokens:
        plain.generate(**options, **with_cache(caches[1]), max_new_tokens=tokens)
    assert_close(held(caches[0]), held(caches[1]))


def test_a_forward_takes_the_chunked_kernel_and_leaves_transformers_cache(pair, device):
    model, patch, plain = pair()
    ids = torch.randint(1, 96, (1, 67), device=device)

    def outcome(each):
        first = each(ids[:, :66], use_cache=True)
        second = each(ids[:, 66:], **with_cache(cache_of(first)))
        return first.logits, second.logits, held(cache_of(second))

    assert_close(outcome(model), outcome(plain))
    assert sum(n for name, n in patch.calls.items() if name.startswith("gated_delta_net")) == 2


def test_a_layer_that_is_hooked_keeps_transformers_modules(tiny_model, ids):
    model = tiny_model("qwen3_5_text", **SIZES)
    expected, patch = model(ids).logits, library.patch(model)
    for layer in model.model.layers:
        layer.mlp.register_forward_hook(lambda *_: None)
    assert_close(model(ids).logits, expected)
    assert patch.calls.total() == patch.fallbacks.total() == 2  # the last norm and the head


def test_a_changed_delta_net_is_left(tiny_model, monkeypatch):
    modeling = pytest.importorskip("transformers.models.qwen3_5.modeling_qwen3_5")
    monkeypatch.setattr(modeling.l2norm, "__code__", (lambda x, dim=-1, eps=0: x).__code__)
    patch = library.patch(tiny_model("qwen3_5_text", **SIZES))
    assert "GatedDeltaNet does not compute" in patch.left["generate"]


def test_a_multimodal_checkpoint_with_mtp_loads_and_is_vendored(tiny_model, kgen, vendored, ids):
    from safetensors.torch import load_file, save_file

    text = tiny_model("qwen3_5_text", **SIZES).config.to_dict()
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    whole = transformers.AutoConfig.for_model("qwen3_5", text_config=text, vision_config=vision)
    plain = transformers.AutoModelForImageTextToText.from_config(whole).to(ids.device).eval()
    plain.save_pretrained("model")
    path = "model/model.safetensors"
    save_file(load_file(path) | {"mtp.fc.weight": torch.ones(4, 4)}, path, {"format": "pt"})
    assert kgen("init", "--model", "model").exit_code == kgen("render").exit_code == 0
    options = {"input_ids": ids[1:], **EVERYTHING, "max_new_tokens": 2}
    for model in (library.load("model", patched=False), vendored().load("model", patched=False)):
        patch = vendored().patch(model, strict=True)
        assert_same(model.generate(**options), plain.generate(**options))
        assert steps(patch) == 1


@pytest.mark.parametrize(
    "quantization",
    [
        {"quant_method": "fp8", "weight_block_size": [32, 32]},
        {"quant_method": "awq", "group_size": 32},
    ],
    ids=lambda keys: keys["quant_method"],
)
def test_packed_weights_beside_plain_gates(quantization, tiny_model, kgen, ids, monkeypatch):
    monkeypatch.setattr(session, "_ROUND_TOKENS", 8)  # or a GPU would round the prompt to FP8
    keys = tiny_model("qwen3_5_text", torch.float16, **SIZES).config.to_dict()
    left_out = {"modules_to_not_convert": ["in_proj_a", "in_proj_b", "lm_head"]}
    Path("config.json").write_text(
        json.dumps(keys | {"quantization_config": quantization | left_out})
    )
    assert kgen("init", "--model", ".").exit_code == kgen("render").exit_code == 0
    model = building.build(config.read("."), ids.device.type)
    mixer = model.model.layers[0].linear_attn
    assert hasattr(mixer.in_proj_z, "scheme") and not hasattr(mixer.in_proj_a, "scheme")
    options = {"input_ids": ids[1:], **EVERYTHING, "max_new_tokens": 2}
    options["sequence_bias"] = [[[7], 100.0]]  # or a near tie could send them different ways
    expected, patch = model.generate(**options), library.patch(model, "generated", strict=True)
    got = model.generate(**options)
    torch.testing.assert_close(got.logits, expected.logits, rtol=1e-2, atol=1e-2)
    assert steps(patch) == 1


def test_training_leaves_the_delta_net_to_transformers(tiny_model, kgen, ids):
    model = tiny_model("qwen3_5_text", **SIZES).train()
    model.config.save_pretrained("model")
    assert kgen("init", "--model", "model", "--training").exit_code == kgen("render").exit_code == 0

    def gradients():
        with torch.enable_grad():
            return torch.autograd.grad(model(ids, labels=ids).loss, [*model.parameters()])

    expected, patch = gradients(), library.patch(model, "generated", training=True, strict=True)
    torch.testing.assert_close(gradients(), expected, rtol=1e-3, atol=1e-4)
    assert {name.split("_")[0] for name in patch.calls} == {"rmsnorm", "gemm", "rope", "linear"}
    assert "no backward pass" in patch.left["model.layers.0"]


SHARDED = """
import os, torch, torch.distributed as dist, transformers, kgen
from transformers.distributed import DistributedConfig

rank = int(os.environ["RANK"])
dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=rank, world_size=2)
load, ids = transformers.AutoModelForCausalLM.from_pretrained, torch.tensor([[7, 11, 3]])
options = {"max_new_tokens": 2, "return_dict_in_generate": True, "output_logits": True}
model = load("model", distributed_config=DistributedConfig(tp_size=2))
patch = kgen.patch(model, "generated")
got, expected = (each.generate(ids, **options).logits for each in (model, load("model")))
torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-3)
assert any("delta" in name for name in patch.calls) and not patch.fallbacks, str(patch)
dist.destroy_process_group()
"""


def test_generate_runs_on_transformers_shards(tiny_model, kgen, tmp_path):
    tiny_model("qwen3_5_text", **SIZES).save_pretrained("model")
    assert kgen("init", "--model", "model", "--tp", 2).exit_code == kgen("render").exit_code == 0
    run_ranks(SHARDED, tmp_path)


@pytest.mark.gpu
def test_after_4096_steps_bfloat16_is_as_near_float64_as_transformers_own(tiny_model, device):
    sizes = {"hidden_size": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
    model = tiny_model("qwen3_5_text", torch.bfloat16, **SIZES | sizes)
    text = torch.randint(1, 96, (1, 4100), device=device)

    def follow(input_ids, scores):
        return torch.zeros_like(scores).index_fill(1, text[0, input_ids.shape[1]][None], 1)

    truth, theirs = (
        each(text).logits[0, -65:-1] for each in (copy.deepcopy(model).double(), model)
    )
    patch = library.patch(model, strict=True)
    options = GREEDY | EVERYTHING | {"max_new_tokens": 4097, "logits_processor": [follow]}
    ours = torch.cat(model.generate(text[:, :3], **options).logits[-64:])
    assert (ours - truth).norm() <= 1.5 * (theirs - truth).norm()
    assert steps(patch) == 4096


@pytest.mark.parametrize("model_type", ["qwen3_5_moe_text", "qwen3_next"])
def test_many_rows_share_and_give_up_their_slots(model_type, pair, device, monkeypatch):
    """A prompt spans two forwards, and a callback's hook then hands all to transformers' cache."""
    monkeypatch.setattr("kgen.patcher.engine.paged.scheduler.CHUNK", 6)
    model, patch, plain = pair(model_type)
    patch.strict, seen = False, {model: [], plain: []}
    options = left_padded([[5], range(7, 15), range(7, 15)], device) | {"max_new_tokens": 4}
    for each, scores in seen.items():

        def process(ids, found, each=each, scores=scores):
            scores.append(found[1:] if ids.shape[1] > 8 else found)
            if ids.shape[1] == 10:
                each.model.norm.register_forward_hook(lambda *_: None)
            return found + 100 * torch.eye(3, 96, device=device).roll(ids.shape[1], 1)

        each.generate(**options, logits_processor=[process], eos_token_id=8)
    assert_close(*seen.values())
    assert steps(patch) == 2 and any("page_table" in name for name in patch.calls)
