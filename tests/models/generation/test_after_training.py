"""The loop serves a model with what trainers leave on it."""

import copy
import functools

import pytest
import torch
from generating import GREEDY, assert_generates_alike, step_count

import kgen

accelerate = pytest.importorskip("accelerate")
peft = pytest.importorskip("peft")


@pytest.fixture
def ids(device):
    return torch.tensor([[7, 11, 3]], device=device)


def checkpoint(model):
    model.gradient_checkpointing_enable()
    model.enable_input_require_grads()
    return model


def merge_adapter(model, patch=lambda model: None):
    torch.manual_seed(1)
    config = peft.LoraConfig(
        r=2, target_modules="all-linear", init_lora_weights=False, modules_to_save=["lm_head"]
    )
    patch(wrapped := peft.get_peft_model(model, config))
    return wrapped.merge_and_unload()


def grow_vocabulary(model):
    torch.manual_seed(1)
    model.resize_token_embeddings(104, mean_resizing=False)
    return model


def mix_precision(model):
    try:
        cpu = model.device.type == "cpu"
        return accelerate.Accelerator(mixed_precision="bf16", cpu=cpu).prepare(model)
    finally:
        accelerate.state.AcceleratorState._reset_state(True)


@pytest.mark.parametrize(
    ("change", "options", "training"),
    [
        (checkpoint, {}, True),
        (merge_adapter, {}, False),
        (merge_adapter, {}, True),
        (grow_vocabulary, {}, False),
        (grow_vocabulary, {"tie_word_embeddings": True}, True),
    ],
)
@pytest.mark.usefixtures("kept_sessions")
def test_a_change_after_patch_keeps_the_loop(change, options, training, tiny_model, ids):
    model, plain = (tiny_model(num_hidden_layers=1, **options) for _ in range(2))
    patch = kgen.patch(model, training=training)
    model.generate(ids, max_new_tokens=1)
    assert_generates_alike(change(model), change(plain), input_ids=ids, max_new_tokens=2)
    assert step_count(patch, layers=1) == 1 and not patch.fallbacks


def test_a_model_that_was_patched_with_its_adapter_gains_the_loop_once_merged(tiny_model, ids):
    def patch_and_generate(wrapped):
        patches.append(kgen.patch(wrapped))
        wrapped.generate(input_ids=ids, max_new_tokens=1)
        assert patches[0].fallbacks[patches[0].left["base_model.model.generate"]] == 1
        patches[0].fallbacks.clear()

    patches, (model, plain) = [], (tiny_model(num_hidden_layers=1) for _ in range(2))
    model = merge_adapter(model, patch_and_generate)
    assert_generates_alike(model, merge_adapter(plain), input_ids=ids, max_new_tokens=2)
    assert step_count(patches[0], layers=1) == 1 and not patches[0].fallbacks
    assert "base_model.model.generate" in patches[0].swapped.keys() - patches[0].left.keys()


def test_a_copy_keeps_the_loop_when_its_original_is_resized(pair, ids):
    model, patch, plain = pair(num_hidden_layers=1)
    twin = copy.deepcopy(model)
    grow_vocabulary(model).generate(ids, max_new_tokens=1)
    assert_generates_alike(twin, plain, input_ids=ids, max_new_tokens=2)
    assert step_count(patch, layers=1) == 1 and not patch.fallbacks


def test_checkpointing_in_training_mode_gives_what_it_gave(pair, ids):
    model, _, plain = pair(num_hidden_layers=1)
    got, expected = (checkpoint(each).train().generate(ids, **GREEDY) for each in (model, plain))
    assert torch.equal(got, expected)


@pytest.mark.parametrize("order", ["patch first", "patch for training first", "wrap first"])
def test_autocast_to_the_weights_dtype_keeps_the_loop(order, tiny_model, ids):
    model, plain = (tiny_model(dtype=torch.bfloat16, num_hidden_layers=1) for _ in range(2))
    if order == "wrap first":
        mix_precision(model)
    patch = kgen.patch(model, training="training" in order)
    options = {"max_new_tokens": 2, "return_dict_in_generate": True, "output_logits": True}
    options["logits_processor"] = [lambda _, scores: torch.zeros_like(scores)]
    got, expected = (mix_precision(each).generate(ids, **options) for each in (model, plain))
    torch.testing.assert_close(got.logits, expected.logits, rtol=0.05, atol=0.1)
    assert step_count(patch, layers=1) == 1 and not patch.fallbacks


def wrap_forward(model):
    model.forward = functools.update_wrapper(functools.partial(model.forward), model.forward)


@pytest.mark.parametrize(
    ("dtype", "change", "reason"),
    [
        (torch.bfloat16, lambda model: model.model.norm.half(), "dtype"),
        (torch.bfloat16, wrap_forward, "another forward"),
        (torch.bfloat16, lambda model: model.register_forward_hook(lambda *_: None), "hook"),
    ],
)
def test_autocast_hides_nothing_else(dtype, change, reason, pair, ids):
    model, patch, _ = pair(dtype=dtype, num_hidden_layers=1)
    change(model)
    mix_precision(model).generate(ids, max_new_tokens=2)
    assert step_count(patch, layers=1) == 0 and any(reason in each for each in patch.fallbacks)
