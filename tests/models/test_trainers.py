"""TRL's GRPO and lm-evaluation-harness take the fast loop after one `kgen.patch`."""

import copy
import runpy

import pytest
import torch
from current_models import slow_except
from generating import GREEDY, step_count
from ranks import run_ranks
from support import ROOT, import_peer

import kgen

SCRIPT = str(ROOT / "docs/examples/grpo.py")
SMALL = {"num_hidden_layers": 1, "intermediate_size": 64}


@pytest.mark.parametrize("lora", [False, True], ids=["all weights", "lora"])
def test_the_docs_grpo_script_rolls_out_in_pages(lora, tiny_model, tokenizer, tmp_path, device):
    """With TRL's defaults: float32 weights, autocast and gradient checkpointing."""
    pytest.importorskip("trl")
    for each in (tiny_model("qwen3", **SMALL), tokenizer):
        each.save_pretrained(tmp_path / "model")
    train = runpy.run_path(SCRIPT)["train"]
    sizes = {"max_completion_length": 3, "num_generations": 2, "per_device_train_batch_size": 2}
    options = sizes | {"max_steps": 2, "use_cpu": device == "cpu", "output_dir": str(tmp_path)}
    patch = train(str(tmp_path / "model"), lora, **options)
    assert 2 <= step_count(patch, layers=1) <= 4, str(patch)
    assert {"prefill", "rmsnorm", "rope"} <= {name.split("_")[0] for name in patch.calls}
    assert any("backward" in name for name in patch.calls) and not patch.fallbacks
    assert any(name.startswith("lora") for name in patch.calls) == lora


def scores_of(model, options, change=lambda: None):
    found = []

    def follow(ids, scores):
        found.append(scores)
        change()
        return torch.zeros_like(scores).index_fill(1, ids.new_tensor([ids.shape[1]]), 1)

    with torch.autocast(model.device.type, torch.bfloat16, enabled=model.dtype == torch.float32):
        model.generate(**options | GREEDY | {"max_new_tokens": 2}, logits_processor=[follow])
    return torch.stack(found)


@pytest.mark.parametrize("model_type", ["qwen3", "gemma3_text"])
def test_float32_weights_under_autocast_are_never_stale(model_type, tiny_model, device):
    model = tiny_model(model_type, tie_word_embeddings=True, **SMALL)
    wide, patch = copy.deepcopy(model).double(), kgen.patch(model)
    options = {"input_ids": torch.tensor([[7, 11, 3]], device=device)}
    for _ in range(2):  # a callback changes a weight in place, for this call and for the next
        ours, truth = (
            scores_of(
                each, options, lambda w=each.model.layers[0].mlp.up_proj.weight: w.data.mul_(-1.2)
            )
            for each in (model, wide)
        )
        assert (ours - truth).norm() <= 0.02 * truth.norm()
    assert step_count(patch, layers=1) == 2 and not patch.fallbacks


@pytest.mark.parametrize("name", slow_except("glm4_moe", "gemma4_text small", "nemotron_h"))
def test_the_current_models_take_the_loop_under_autocast(name, current_model, device):
    model = current_model(name)
    options = {"input_ids": torch.tensor([[7, 11, 3]], device=device)}
    expected, patch = scores_of(model, options), kgen.patch(model)
    assert (scores_of(model, options) - expected).norm() <= 0.03 * expected.norm()
    assert any(each.startswith("prefill") for each in patch.calls) and not patch.fallbacks


def test_a_call_under_autocast_says_why_it_gets_no_pages(tiny_model, device):
    dynamic = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 2.0}
    model = tiny_model("qwen3", rope_parameters=dynamic, **SMALL)
    patch = kgen.patch(model, training=True)
    scores_of(model, {"input_ids": torch.tensor([[7, 11, 3]], device=device)})
    assert "1 since no graph can hold its rotary embedding" in str(patch)
    assert "must compute in" not in str(patch)


def test_a_rollout_shares_the_rounding_errors_of_the_trainers_forward(tiny_model, device):
    model = tiny_model("qwen3", **SMALL)
    wide, patch = copy.deepcopy(model).double(), kgen.patch(model, training=True)
    ids = torch.randint(2, 96, (8, 5), device=device)
    rollout = scores_of(model, {"input_ids": ids})[0]
    with torch.no_grad():
        truth = wide(ids).logits[:, -1]
        with torch.autocast(device, torch.bfloat16):
            trained = model(ids).logits[:, -1]
    # Independent errors would make this ratio 1.4.
    assert (rollout - trained).norm() <= 0.75 * (trained - truth).norm()
    assert step_count(patch, layers=1) == 1 and not patch.fallbacks


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 4])
def test_a_rollout_gives_all_its_memory_back(rows, tiny_model, device):
    model = tiny_model(dtype=torch.bfloat16)
    kgen.patch(model, training=True, strict=True)
    ids = torch.ones(rows, 5, device=device).long()
    model.generate(ids.repeat(2, 1), **GREEDY)  # cuBLAS keeps a workspace after a first capture
    torch.cuda.empty_cache()
    before = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    model.generate(ids.repeat(1, 40), max_new_tokens=50)
    assert torch.cuda.memory_allocated() == before[0]
    assert torch.cuda.memory_reserved() <= before[1] + 2**21  # the segment of the last logits


def test_lm_evaluation_harness_gives_the_same_answers(tiny_model, tokenizer):
    harness, api = import_peer("lm_eval.models.huggingface"), import_peer("lm_eval.api.instance")
    options = {"until": ["e", "7"], "max_gen_toks": 3}
    questions = [api.Instance("generate_until", {}, (q, options), 0) for q in ("Why?", "A", "Why?")]
    choices = [api.Instance("loglikelihood", {}, ("Is it", each), 0) for each in (" so", " not")]

    def answers(model):
        judged = harness.HFLM(model, tokenizer=tokenizer, batch_size=4)
        return judged.generate_until(questions), judged.loglikelihood(choices)

    model = tiny_model(**SMALL)
    expected, patch = answers(model), kgen.patch(model, strict=True)
    got = answers(model)
    assert got[0] == expected[0] and any("page_table" in name for name in patch.calls)
    torch.testing.assert_close(got[1], expected[1], rtol=1e-3, atol=1e-3)


GRPO = """
import os, runpy, sys, torch, torch.distributed as dist

rank = int(os.environ["RANK"])
os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "LOCAL_WORLD_SIZE": "2"}
dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=rank, world_size=2)
sizes = {"max_completion_length": 2, "num_generations": 2, "per_device_train_batch_size": 2}
options = sizes | {"max_steps": 1, "use_cpu": True, "ddp_backend": "gloo", "save_strategy": "no"}
patch = runpy.run_path(sys.argv[1])["train"]("model", False, **options)
assert any("page_table" in name for name in patch.calls) and not patch.fallbacks, str(patch)
assert sys.modules["accelerate"].PartialState().num_processes == 2
"""


def test_grpo_in_two_processes(tiny_model, tokenizer, tmp_path):
    pytest.importorskip("trl")
    for each in (tiny_model("qwen3", **SMALL), tokenizer):
        each.save_pretrained(tmp_path / "model")
    run_ranks(GRPO, tmp_path, SCRIPT)
