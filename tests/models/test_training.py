"""`kgen.patch(model, training=True)` beside the same model of transformers without it."""

import copy
import json
from pathlib import Path

import pytest
import torch
from support import assert_refused

import kgen as library
from kgen.specs import manifest

transformers = pytest.importorskip("transformers")

SMALL = {"num_hidden_layers": 1, "intermediate_size": 96}
QWEN = {"model_type": "qwen3", "tie_word_embeddings": True, **SMALL}
ARCHITECTURES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "gemma2": {"final_logit_softcapping": 2.0, "sliding_window": 2, "attn_implementation": "eager"},
    "phi3": {"partial_rotary_factor": 0.5},
    "olmo2": {},
    "granite": {"logits_scaling": 4.0, "residual_multiplier": 0.3, "attention_multiplier": 0.2},
    "glm4": {},
}
SLOW_ARCHITECTURES = {
    "mistral": {"sliding_window": 2},
    "ministral3": {},
    "qwen2": {},
    "gemma3_text": {},
    "smollm3": {"no_rope_layer_interval": 1},
}


@pytest.fixture
def batch(device):
    ids = torch.tensor([[5, 9, 4, 0], [7, 11, 3, 8]], device=device)
    return {"input_ids": ids, "attention_mask": ids != 0, "labels": ids.masked_fill(ids == 0, -100)}


def step(model, batch, **options):
    """The loss, and the gradient of each parameter that has one."""
    model.zero_grad()
    torch.manual_seed(1)
    loss = model(**batch, **options).loss
    loss.backward()
    gradients = {name: p.grad.clone() for name, p in model.named_parameters() if p.requires_grad}
    return {"loss": loss.detach(), **gradients}


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, rtol=1e-3, atol=2e-5)


def families(patch):
    return {name.split("_")[0] + "_gated" * ("_mul" in name) for name in patch.calls}


def nodes(loss):
    found, pending = set(), [loss.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in found:
            found.add(node)
            pending += [following for following, _ in node.next_functions]
    return {node.name() for node in found}


def test_a_tied_qwen3_gets_torchs_gradients_from_none_of_torchs_own(tiny_model, batch):
    model = tiny_model(**QWEN | {"num_hidden_layers": 2}).train()
    assert model.lm_head.weight is model.model.embed_tokens.weight
    expected, before = step(model, batch), nodes(model(**batch).loss)
    patch = library.patch(model, training=True, strict=True)
    assert_same(step(model, batch), expected)

    words = ("Rsqrt", "Mean", "Pow", "Norm", "Silu", "Sigmoid", "Softmax", "Loss", "Mm")
    after = nodes(model(**batch).loss)
    assert {"RsqrtBackward0", "SiluBackward0", "LogSoftmaxBackward0", "NllLossBackward0"} <= before
    assert [name for name in after if any(word in name for word in words)] == []
    patch.undo()
    assert nodes(model(**batch).loss) == before


@pytest.mark.parametrize(
    "name", [*ARCHITECTURES, *(pytest.param(n, marks=pytest.mark.slow) for n in SLOW_ARCHITECTURES)]
)
def test_an_architecture_whole_and_module_by_module(name, tiny_model, batch):
    model = tiny_model(name, **SMALL, **(ARCHITECTURES | SLOW_ARCHITECTURES)[name]).train()
    expected = step(model, batch)
    patch = library.patch(model, training=True, strict=True)
    assert_same(step(model, batch), expected)
    assert {"gemm", "gemm_gated", "rmsnorm", "linear"} <= families(patch)

    patch.calls.clear()
    model.gradient_checkpointing_enable()
    assert_same(step(model, batch), expected)
    assert families(patch) - {"rope"} == {"gemm_gated", "rmsnorm", "linear"}


def test_dropout_draws_what_it_drew(tiny_model, batch):
    model = tiny_model("phi3", **SMALL, attention_dropout=0.3, resid_pdrop=0.3).train()
    expected = step(model, batch)
    library.patch(model, training=True, strict=True)
    assert_same(step(model, batch), expected)


def test_autocast_gives_float32_weights_float32_gradients(tiny_model, batch, device):
    model = tiny_model(**QWEN).train()

    def error(truth):
        model.zero_grad()
        with torch.autocast(device, torch.bfloat16):
            loss = model(**batch).loss
        loss.backward()
        assert {p.grad.dtype for p in model.parameters()} == {torch.float32}
        return sum(
            (p.grad - truth[n]).norm() / truth[n].norm() for n, p in model.named_parameters()
        )

    truth = step(model, batch)
    own = error(truth)
    patch = library.patch(model, training=True, strict=True)
    assert error(truth) < 1.5 * own
    assert families(patch) == {"rmsnorm", "rope", "gemm_gated", "linear"}


@pytest.mark.parametrize("patched_first", [False, True])
def test_lora(patched_first, tiny_model, batch):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(2)
        options = {"target_modules": ["q_proj", "v_proj", "down_proj"], "init_lora_weights": False}
        return peft.get_peft_model(model, peft.LoraConfig(lora_dropout=0.2, **options)).train()

    expected, model = step(adapted(tiny_model(**QWEN)), batch), tiny_model(**QWEN)
    patch = patched_first and library.patch(model, training=True, strict=True)
    model = adapted(model)
    patch = patch or library.patch(model, training=True, strict=True)
    assert_same(step(model, batch), expected)
    assert families(patch) == {"rmsnorm", "rope", "gemm_gated", "linear"}


def test_lora_on_every_projection_beside_a_trained_head(tiny_model, batch):
    peft = pytest.importorskip("peft")
    options = {"target_modules": "all-linear", "modules_to_save": ["lm_head"]}
    model = tiny_model("qwen3", **SMALL)
    model = peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, **options)).train()
    expected = step(model, batch)
    patch = library.patch(model, training=True, strict=True)
    assert_same(step(model, batch), expected)
    assert families(patch) == {"rmsnorm", "rope"}


def test_the_trainer_accumulates_batches_of_unequal_lengths(tiny_model, tmp_path, device):
    texts = [[5, 9, 4], [7, 11, 3], [2, 6, 1], [8, 8, 3]]
    data = [{"input_ids": t, "labels": [-100] * (i % 3) + t[i % 3 :]} for i, t in enumerate(texts)]
    options = transformers.TrainingArguments(
        tmp_path,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        num_train_epochs=1,
        optim="sgd",
        learning_rate=0.1,
        logging_steps=1,
        report_to=[],
        disable_tqdm=True,
        use_cpu=device == "cpu",
    )

    def trained(model):
        trainer = transformers.Trainer(model, options, train_dataset=data)
        trainer.train()
        losses = [line["loss"] for line in trainer.state.log_history if "loss" in line]
        saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-2")
        return losses, saved.state_dict()

    expected, model = trained(tiny_model(**QWEN)), tiny_model(**QWEN).cpu()
    patch = library.patch(model, training=True, strict=True)
    assert_same(trained(model), expected)
    assert patch.calls["linear_cross_entropy_h64_v96_fp32_tokens"] == 4


def test_the_trainer_in_mixed_precision_also_evaluates(tiny_model, tmp_path, device):
    data = [{"input_ids": text, "labels": text} for text in ([5, 9, 4], [7, 11, 3])]
    flags = {"bf16": True, "gradient_checkpointing": True, "use_cpu": device == "cpu"}
    options = transformers.TrainingArguments(tmp_path, max_steps=2, report_to=[], **flags)

    def outcome(model):
        trainer = transformers.Trainer(model, options, train_dataset=data)
        loss = trainer.train().training_loss
        trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False)
        return loss, trainer.predict(data).predictions

    expected, model = outcome(tiny_model(**QWEN)), tiny_model(**QWEN)
    patch = library.patch(model, training=True, strict=True)
    torch.testing.assert_close(outcome(model), expected, rtol=0.01, atol=0.05)
    assert patch.calls["linear_cross_entropy_h64_v96_bf16_tokens"] == 2


def test_logits_are_there_for_whoever_can_want_them(tiny_model, batch):
    model = tiny_model(**QWEN).train()
    expected = model(**batch)
    patch = library.patch(model, training=True)
    assert model(**batch).logits is None
    assert_same(model(batch["input_ids"], batch["attention_mask"]).logits, expected.logits)
    assert_same(model(**batch, return_dict=False)[:2], expected[:2])
    with model.lm_head.register_forward_hook(lambda *_: None):
        assert_same(model(**batch).logits, expected.logits)
    with torch.no_grad():
        assert_same(model.eval()(**batch).logits, expected.logits)
    assert len(patch.fallbacks) == 2

    patch.undo()
    library.patch(model.train(), training=True, keep_logits=True, strict=True)
    assert_same(model(**batch).to_tuple()[:2], expected[:2])


def test_what_changes_after_the_patch_is_obeyed(tiny_model, batch):
    def changed(model):
        torch.manual_seed(3)
        model.resize_token_embeddings(100, mean_resizing=False)
        gate = model.model.layers[0].mlp.gate_proj
        gate.register_full_backward_hook(lambda module, grads, _: (2 * grads[0],))
        return model.train()

    expected, model = step(changed(tiny_model(**QWEN)), batch), tiny_model(**QWEN)
    patch = library.patch(model, training=True)
    assert_same(step(changed(model), batch), expected)
    assert len(patch.fallbacks) == 2


@pytest.mark.parametrize("count", [11, torch.tensor([[11]])], ids=["number", "tensor"])
def test_shifted_labels_and_a_count(count, tiny_model, batch):
    model = tiny_model(**QWEN).train()
    options = {"shift_labels": batch["labels"].flip(1).contiguous(), "num_items_in_batch": count}
    expected = step(model, batch, **options)
    library.patch(model, training=True, strict=True)
    assert_same(step(copy.deepcopy(model), batch, **options), expected)


@pytest.mark.slow
def test_it_compiles_whole(tiny_model, batch):
    model = tiny_model(**QWEN, use_cache=False).train()
    expected = step(model, batch)
    patch = library.patch(model, training=True, strict=True)
    model.compile(fullgraph=True, backend="aot_eager")
    assert_same(step(model, batch), expected)
    assert {"gemm", "linear"} <= families(patch)


@pytest.mark.slow
def test_generate_keeps_its_loop(tiny_model, batch):
    model, options = tiny_model(**QWEN), {"max_new_tokens": 3, "do_sample": False}
    expected = model.generate(batch["input_ids"][1:], **options)
    patch = library.patch(model, training=True, strict=True)
    assert torch.equal(model.generate(batch["input_ids"][1:], **options), expected)
    assert "decode" in families(patch)


def test_without_training_a_call_that_needs_gradients_takes_its_own_path(tiny_model, batch):
    model = tiny_model(**QWEN).train()
    with library.patch(model) as patch:
        assert model(**batch).logits is not None
    assert not patch.calls and "gradients are needed" in patch.fallbacks


def test_a_mixture_of_experts_keeps_the_loss_of_its_routers(tiny_model, batch):
    model = tiny_model("mixtral", **SMALL, output_router_logits=True, router_aux_loss_coef=1.0)
    expected = step(model.train(), batch)
    patch = library.patch(model, training=True, strict=True)
    assert_same(step(model, batch), expected)
    assert families(patch) == {"rmsnorm", "rope"}


@pytest.mark.parametrize("name", ["qwen3", "gemma2", "granite", "glm4"])
def test_init_writes_the_kernels_of_every_way_to_train(name, tiny_model, batch, kgen, device):
    model = tiny_model(name, **SMALL, **ARCHITECTURES.get(name, {})).train()
    model.config.save_pretrained("model")
    assert kgen("init", "--model", "model", "--dtype", "bf16", "--training").exit_code == 0
    assert kgen("render").exit_code == 0
    written = {path.stem for path in Path("generated").glob("*backward*")}

    wide = library.patch(model, "generated", training=True, strict=True)
    with wide, torch.autocast(device, torch.bfloat16):
        model(**batch)
    with library.patch(model.bfloat16(), "generated", training=True, strict=True) as narrow:
        model(**batch)
        model.gradient_checkpointing_enable()
        model(**batch)
    assert list(narrow.left) == ["model.embed_tokens"]
    used = {*wide.calls, *narrow.calls}
    assert used - written == {name for name in used if name.startswith("linear_cross")} != set()
    assert written <= used


@pytest.mark.parametrize("model_type", ["gemma2", "gemma3_text"])
def test_init_assumes_the_cap_that_transformers_does(model_type, kgen):
    Path("config.json").write_text(json.dumps({"model_type": model_type}))
    kgen("init", "--model", ".", "--training")
    cap = transformers.AutoConfig.for_model(model_type).final_logit_softcapping
    (loss,) = (spec for spec in manifest.load().specs if "entropy" in spec.name)
    assert loss.parameters.softcap == (cap or 0)


@pytest.mark.parametrize(
    ("model_type", "options", "word"),
    [("llama", ["--tp", 2], "--tp"), ("gpt2", [], "gpt2")],
)
def test_init_refuses_what_it_cannot_train(model_type, options, word, kgen):
    Path("config.json").write_text(json.dumps({"model_type": model_type}))
    assert_refused(kgen("init", "--model", ".", "--training", *options), "--training", word)
    assert not Path("kgen.toml").exists()
