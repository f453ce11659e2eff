"""The loop serves a peft model with its LoRA adapter, merged or live."""

import functools

import pytest
import torch
from generating import GREEDY, assert_generates_alike, assert_same_scores, step_count

import kgen

peft = pytest.importorskip("peft")

pytestmark = pytest.mark.usefixtures("kept_sessions")


@pytest.fixture
def ids(device):
    return torch.tensor([[7, 11, 3]], device=device)


@pytest.fixture
def adapted(tiny_model):
    """A patched peft model with its patch, and its twin without one."""

    def build(model_type="llama", sizes=(), patch_first=False, training=False, **lora):
        model, plain = (tiny_model(model_type, num_hidden_layers=1, **dict(sizes)) for _ in "12")
        patch = kgen.patch(model, training=training) if patch_first else None
        model, plain = adapt(model, **lora), adapt(plain, **lora)
        return model, patch or kgen.patch(model, training=training), plain

    return build


def adapt(model, **options):
    torch.manual_seed(1)
    usual = {"r": 2, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
    return peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, **usual | options))


def merge(*models, **options):
    for model in models:
        model.merge_adapter(**options)


def train(model, plain, ids):
    """Both take the plain one's step, so that their weights stay the same."""
    plain(input_ids=ids, labels=ids).loss.backward()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        if theirs.grad is not None:
            for weight in (ours, theirs):
                weight.data -= 0.02 * theirs.grad.sign()
    plain.zero_grad()


def outcome(model, patch, plain, **options):
    """The fast steps of a call that gives what the plain model gives, and its fallbacks."""
    patch.calls.clear()
    patch.fallbacks.clear()
    assert_generates_alike(model, plain, **{"max_new_tokens": 2} | options)
    return step_count(patch, layers=1), patch.fallbacks


def up_proj(model):
    return model.get_base_model().model.layers[0].mlp.up_proj


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"patch_first": True},
        {"training": True, "use_dora": True},
        {"training": True, "patch_first": True},
        {
            "model_type": "qwen3_moe",
            "target_modules": ["q_proj"],
            "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
        },
    ],
    ids=["adapt first", "patch first", "dora", "patch for training first", "experts"],
)
def test_each_merge_brings_the_loop_back_with_the_new_weights(options, adapted, ids):
    model, patch, plain = adapted(**options)
    for caller in (model, model.get_base_model()):
        merge(model, plain, safe_merge=caller is not model)  # which gives experts new storage
        assert outcome(caller, patch, plain, input_ids=ids, max_new_tokens=3) == (2, {})
        model.unmerge_adapter()
        plain.unmerge_adapter()
        train(model, plain, ids)
        steps, fallbacks = outcome(caller, patch, plain, input_ids=ids)
        if options.keys() & {"use_dora", "target_parameters"}:
            assert steps == 0 and any("not merged" in each for each in fallbacks)
        else:
            assert (steps, fallbacks) == (1, {})


def test_a_weight_in_new_storage_is_read_from_there(adapted, ids):
    model, patch, plain = adapted()
    merge(model, plain)
    assert outcome(model, patch, plain, input_ids=ids, max_new_tokens=3) == (2, {})
    kept = up_proj(model).weight.data  # or its address could be used again
    for each in (model, plain):
        up_proj(each).weight.data = -kept
    assert outcome(model, patch, plain, input_ids=ids, max_new_tokens=3) == (2, {})


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"target_modules": ["embed_tokens"], "use_dora": True},
        {"target_modules": ["v_proj"], "lora_bias": True, "sizes": {"attention_bias": True}},
    ],
    ids=["ends", "dora", "bias"],
)
def test_other_targets_take_the_loop(options, adapted, ids):
    model, patch, plain = adapted(**options)
    model.enable_input_require_grads()
    merge(model, plain)
    assert outcome(model, patch, plain, input_ids=ids) == (1, {})


@pytest.mark.parametrize("patch_first", [False, True])
def test_a_padded_prompt_is_followed_by_fast_steps(patch_first, adapted, prompt):
    model, patch, plain = adapted(patch_first=patch_first)
    merge(model, plain)
    steps, fallbacks = outcome(model, patch, plain, **prompt)
    assert steps == 1 and fallbacks.keys() == ({"a module was replaced"} if patch_first else set())


def test_an_adapter_on_a_vision_tower_need_not_be_merged(tiny_multimodal, ids):
    model, plain = (adapt(tiny_multimodal("gemma3"), target_modules=["q_proj"]) for _ in "12")
    patch = kgen.patch(model)
    merge(model, plain)
    for each in (model, plain):
        tower = each.get_base_model().model.vision_tower
        next(m for m in tower.modules() if isinstance(m, peft.tuners.lora.Linear)).unmerge()
    assert_generates_alike(model, plain, input_ids=ids, max_new_tokens=2)
    assert step_count(patch) == 1 and not patch.fallbacks


def test_a_forward_that_is_bound_to_its_layer_keeps_the_loop(adapted, ids):
    model, patch, plain = adapted(training=True)
    mlp = model.get_base_model().model.layers[0].mlp
    mlp.forward = type(mlp).forward.__get__(mlp)
    merge(model, plain)
    assert outcome(model, patch, plain, input_ids=ids) == (1, {})


def double(module):
    module.register_forward_hook(lambda _, __, result: 2 * result)


def replace_forward(module):
    forward = module.forward
    module.forward = lambda x: 2 * forward(x)


class OwnVariant:
    pass


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (double, "a hook"),
        (lambda layer: double(layer.base_layer), "a hook"),
        (replace_forward, "another forward"),
        (lambda layer: layer.enable_adapters(False), "disabled"),
        (lambda layer: layer.lora_variant.update(default=OwnVariant()), "OwnVariant"),
        (lambda layer: setattr(layer, "_check_forward_args", lambda x: None), "was replaced"),
    ],
)
def test_a_layer_that_may_do_more_than_its_base_falls_back(change, reason, adapted, ids):
    model, patch, plain = adapted(patch_first=True, training=True, target_modules=["up_proj"])
    merge(model, plain)
    change(up_proj(model))
    change(up_proj(plain))
    steps, fallbacks = outcome(model, patch, plain, input_ids=ids)
    assert steps == 0 and any(reason in each for each in fallbacks)


def test_a_replaced_forward_of_the_class_falls_back(adapted, ids, monkeypatch):
    model, patch, plain = adapted()
    merge(model, plain)
    forward = (kind := type(up_proj(model))).forward
    monkeypatch.setattr(kind, "forward", functools.wraps(forward)(lambda *a: 2 * forward(*a)))
    steps, fallbacks = outcome(model, patch, plain, input_ids=ids)
    assert steps == 0 and fallbacks["peft's Linear.forward was replaced"] == 1


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"modules_to_save": ["lm_head"]}, "ModulesToSaveWrapper"),
        ({"trainable_token_indices": [7]}, "TrainableTokensWrapper"),
    ],
)
def test_other_wrappers_fall_back(options, reason, adapted, ids):
    model, patch, plain = adapted(**options)
    merge(model, plain)
    steps, fallbacks = outcome(model, patch, plain, input_ids=ids)
    assert steps == 0 and any(reason in each for each in fallbacks)


def test_adapter_names_are_refused_as_by_peft(adapted, ids):
    model, _, _ = adapted()
    model.eval().merge_adapter()
    with pytest.raises(ValueError, match="merged adapters"):
        model.generate(input_ids=ids, max_new_tokens=2, adapter_names=["__base__"])


def test_a_callback_that_unmerges_ends_the_fast_steps(adapted, ids):
    def generate(each):
        def unmerge(tokens, scores):
            if tokens.shape[1] == 4:
                each.unmerge_adapter()
            return scores

        each.merge_adapter()
        options = {"return_dict_in_generate": True, "output_logits": True, "do_sample": False}
        return each.generate(input_ids=ids, max_new_tokens=3, logits_processor=[unmerge], **options)

    model, patch, plain = adapted()
    torch.testing.assert_close(generate(model).logits, generate(plain).logits, rtol=1e-3, atol=1e-3)
    assert step_count(patch, layers=1) > 0 and patch.fallbacks["its adapters were changed"] == 1


@pytest.mark.parametrize(
    "options",
    [
        {"model_type": "gemma3_text", "use_rslora": True},
        {"model_type": "phi3"},
        {"model_type": "granite", "sizes": {"residual_multiplier": 0.3}},
        {
            "target_modules": ["q_proj", "v_proj", "up_proj", "lm_head"],
            "rank_pattern": {"up_proj": 3},
        },
        {"model_type": "qwen2_moe", "target_modules": ["shared_expert_gate"]},
    ],
    ids=["norms after", "fused projections", "scaled branches", "some layers", "shared expert"],
)
def test_a_live_adapter_on_many_rows(options, adapted, prompt):
    model, patch, plain = adapted(**options)
    assert_same_scores(model, plain, prompt | GREEDY | {"max_new_tokens": 2})
    assert any(name.startswith("lora") for name in patch.calls), str(patch)
    assert not patch.fallbacks


def test_each_change_of_adapter_holds_for_the_next_call(adapted, ids, prompt):
    def add(model):
        torch.manual_seed(2)
        other = peft.LoraConfig(r=3, target_modules=["o_proj"], init_lora_weights=False)
        model.add_adapter("other", other)
        model.set_adapter("other")

    model, patch, plain = adapted(patch_first=True, target_modules=["up_proj"])
    for change in (
        lambda each: None,
        lambda each: up_proj(each).lora_B["default"].weight.data.mul_(-2),
        lambda each: up_proj(each).scale_layer(3.0),
        lambda each: each.base_model.disable_adapter_layers(),
        lambda each: each.base_model.enable_adapter_layers(),
        add,
    ):
        change(model)
        change(plain)
        assert_same_scores(model, plain, prompt | GREEDY | {"max_new_tokens": 2})
    assert not patch.fallbacks


@pytest.mark.parametrize(
    ("options", "change", "reason"),
    [
        ({"lora_dropout": 1.0}, lambda each: each.train(), "dropout"),
        ({}, lambda each: double(up_proj(each).lora_A["default"]), "a hook"),
        ({"rank_pattern": {"up_proj": 3}}, id, "differ in rank"),
        ({"target_modules": ["embed_tokens"]}, id, "no linear layer"),
    ],
)
def test_a_live_adapter_that_no_kernel_serves_falls_back(options, change, reason, adapted, ids):
    model, patch, plain = adapted(**options)
    change(model)
    change(plain)
    steps, fallbacks = outcome(model, patch, plain, input_ids=ids)
    assert steps == 0 and any(reason in each for each in fallbacks)


@pytest.fixture
def packed(tiny_model, tmp_path, device):
    """A model from `kgen.load` with FP8 weights, and its dequantized twin."""
    checkpoints = pytest.importorskip("checkpoints")
    plain = tiny_model(
        "llama", torch.float16, hidden_size=128, intermediate_size=128, num_hidden_layers=1
    )
    folder, twin = checkpoints.write(
        plain.cpu(), tmp_path, *checkpoints.fp8(), checkpoints.is_projection
    )
    return kgen.load(folder, device=device, patched=False), type(plain).from_pretrained(twin).to(
        device
    )


def test_peft_adapts_packed_weights(packed, prompt):
    model, plain = map(adapt, packed)
    patch = kgen.patch(model, strict=True)
    options = prompt | GREEDY | {"max_new_tokens": 2, "sequence_bias": [[[7], 100.0]]}
    assert_same_scores(model, plain, options, tolerance=3e-2)
    assert {"lora", "quantized"} <= {name.split("_")[0] for name in patch.calls}


def test_nothing_is_merged_into_packed_weights(packed):
    with pytest.raises(RuntimeError, match="stays packed"):
        adapt(packed[0]).merge_adapter()
