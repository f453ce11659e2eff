"""The less usual ways to train a patched model: other trainers, checkpoints and gradients."""

import contextlib
import copy
import functools
import pickle

import pytest
import torch
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import kgen as library

transformers = pytest.importorskip("transformers")

SMALL = {"num_hidden_layers": 1, "intermediate_size": 32}


@pytest.fixture
def ids(device):
    return torch.tensor([[5, 9, 2]], device=device)


@pytest.fixture
def same(tiny_model):
    """Runs `use(model)` on a plain model and on a patched one, and returns the patch."""

    def compare(use, model_type="llama", training=True, **options):
        model = tiny_model(model_type, **SMALL | options).train()
        plain, patch = copy.deepcopy(model), library.patch(model, training=training)
        torch.testing.assert_close(use(model), use(plain), rtol=1e-3, atol=5e-5)
        return patch

    return compare


def gradients(loss, model):
    return torch.autograd.grad(loss, [each for each in model.parameters() if each.requires_grad])


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("model_type", ["llama", "gemma2", "granite"])
def test_prefix_tuning(model_type, training, same, ids):
    peft = pytest.importorskip("peft")

    def use(model):
        torch.manual_seed(2)
        config = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
        model = peft.get_peft_model(model, config)
        return gradients(model(ids, torch.ones_like(ids), labels=ids).loss, model)

    options = {"residual_multiplier": 0.3} if model_type == "granite" else {}
    assert same(use, model_type, training, **options).calls


def test_gradients_reach_a_mask_through_a_frozen_model(same, ids):
    def use(model):
        mask = torch.zeros(1, 1, 3, 3, device=ids.device, requires_grad=True)
        return torch.autograd.grad(model.requires_grad_(False)(ids, mask, labels=ids).loss, mask)

    patch = same(use, training=False, attn_implementation="eager")
    assert "gradients are needed" in patch.fallbacks


def test_the_outputs_keep_their_places(tiny_model, ids):
    convert = pytest.importorskip("accelerate.utils").convert_to_fp32
    model = tiny_model(**SMALL).train()
    expected = model(ids, labels=ids, output_hidden_states=True)
    library.patch(model, training=True, strict=True)
    with torch.no_grad():
        got = model(ids, labels=ids, output_hidden_states=True)
    rebuilt = (convert(got), pytree.tree_map(lambda x: x, got), pickle.loads(pickle.dumps(got)))
    for output in (got, *rebuilt):
        assert isinstance(output, type(expected)) and list(output) == list(expected)
        assert output[1] is None and output.logits is None
        torch.testing.assert_close(output[::3], expected[::3], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("output", ["loss", "logits"])
def test_batched_gradients(output, same, ids):
    def use(model):
        result = model(ids, labels=ids).loss if output == "loss" else model(ids).logits[0, -1, 0]
        incoming = torch.tensor([1.0, -2.0], device=ids.device)
        return torch.autograd.grad(result, [*model.parameters()], incoming, is_grads_batched=True)

    assert not same(use, "qwen3").fallbacks


def hooked(model):
    return model.model.layers[0].mlp.up_proj.register_forward_hook(lambda *_: None)


@pytest.mark.parametrize("watch", [hooked, lambda _: FlopCounterMode(display=False)])
@pytest.mark.parametrize("when", ["first forward", "backward"])
@pytest.mark.parametrize("own", [False, True], ids=["torch's", "transformers'"])
def test_a_checkpoint_is_recomputed_by_the_path_that_it_took(own, when, watch, same, ids):
    def use(model):
        def forward():
            return model(ids, labels=ids, use_cache=False).loss

        def during(step):
            return watch(model) if step == when else contextlib.nullcontext()

        if own:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        run = forward if own else lambda: checkpoint(forward, use_reentrant=False)
        with during("first forward"):
            loss = run()
        loss = loss + run()
        with during("backward"):
            loss.backward()
        return [each.grad for each in model.parameters()]

    assert same(use).calls


def test_a_checkpoint_from_before_the_patch(tiny_model, ids):
    model = tiny_model(**SMALL).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    expected, loss = gradients(model(ids, labels=ids).loss, model), model(ids, labels=ids).loss
    library.patch(model, training=True)
    torch.testing.assert_close(gradients(loss, model), expected)


def test_strict_raises_when_nothing_was_swapped(tiny_model):
    model = tiny_model("gpt2", num_hidden_layers=1)
    with pytest.raises(library.KgenError, match=r"nothing was swapped.*LayerNorm for training"):
        library.patch(model, training=True, strict=True)
    assert "generate" not in vars(model)
    with pytest.raises(library.KgenError, match=r"nothing was swapped.*on meta"):
        library.patch(model.to("meta"), strict=True)


def test_a_layer_is_listed_with_its_reason_until_it_runs(tiny_model, ids):
    model = tiny_model(**SMALL).train()
    patch = library.patch(model, training=True, strict=True)
    with hooked(model), pytest.raises(library.KgenError):
        model(ids, labels=ids)
    assert "hook" in patch.left["model.layers.0"] and "model.layers.0" not in patch.swapped
    model(ids, labels=ids)
    assert list(patch.left) == ["model.embed_tokens"] and "model.layers.0" in patch.swapped


@pytest.mark.parametrize("as_it_comes", [True, False], ids=["defaults", "whole layers"])
def test_under_trls_trainer_each_listed_kernel_runs(as_it_comes, tiny_model, tmp_path, device):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    from tokenizers import Tokenizer, models

    words = Tokenizer(models.WordLevel({"pad": 0, "end": 1}, "pad"))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="pad", eos_token="end"
    )
    table = datasets.table.InMemoryTable.from_pydict({"input_ids": [[5, 9, 4], [7, 11, 3]]})
    data = datasets.Dataset(table, fingerprint="two texts")  # datasets 5.2 fails to hash a table
    plainly = {} if as_it_comes else {"bf16": False, "gradient_checkpointing": False}
    common = {"max_steps": 2, "optim": "sgd", "learning_rate": 0.1, "report_to": []}
    options = trl.SFTConfig(tmp_path, use_cpu=device == "cpu", **common, **plainly)

    def trained(model):
        trainer = trl.SFTTrainer(model, options, train_dataset=data, processing_class=tokenizer)
        return trainer.train().training_loss

    tiny_model(**SMALL).save_pretrained(tmp_path / "model")
    load = functools.partial(transformers.AutoModelForCausalLM.from_pretrained, tmp_path / "model")
    expected, model = trained(load()), load()
    patch = library.patch(model, training=True, strict=True)
    assert trained(model) == pytest.approx(expected, rel=0.01 if as_it_comes else 1e-4)
    listed = [kernels for name, kernels in patch.swapped.items() if name != "generate"]
    assert set(", ".join(listed).split(", ")) == set(patch.calls)
    assert "computes the loss" in patch.left[""]
    assert ("model.layers.0" in patch.left) == as_it_comes
