"""What `kgen bench --model` finds out without a clock."""

import pytest
import torch
from generating import tokens_in_forwards
from support import assert_refused

import kgen
from kgen.bench import plot, serving
from kgen.bench.generation import open_step, snapshot_of, step_bytes
from kgen.bench.results import ENGINES, Served


@torch.no_grad()
def test_a_steps_floor_counts_the_cache_and_all_weights_but_the_embedding(tiny_model, device):
    model = tiny_model()
    batch, tokens, layers, heads, head_dim = 3, 7, 2, 2, 32
    with kgen.patch(model, strict=True):
        _, read = open_step(snapshot_of(model), torch.ones(batch, tokens, device=device).long())

    weights = sum(p.nbytes for name, p in model.named_parameters() if "embed" not in name)
    assert read == weights + 2 * layers * batch * heads * tokens * head_dim * torch.float32.itemsize


@torch.no_grad()
def test_it_counts_only_the_chosen_experts_and_a_recurrent_state_twice(tiny_model):
    heads = {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
    sizes = {"linear_key_head_dim": 32, "linear_value_head_dim": 16, "moe_intermediate_size": 16}
    kinds = ["linear_attention", "full_attention"]
    model = tiny_model(
        "qwen3_next", layer_types=kinds, num_experts=8, num_experts_per_tok=2, **heads, **sizes
    )
    weights = {name: p.nbytes for name, p in model.named_parameters() if "embed" not in name}
    experts = sum(size for name, size in weights.items() if ".experts." in name)
    expected = sum(weights.values()) - experts * 6 // 8 + 2 * (2 * 32 * 16) * 4
    assert step_bytes(snapshot_of(model), batch=1, length=0) == expected


@pytest.mark.parametrize(("workload", "tokens"), [("offline", 140_797), ("rollouts", 57_542)])
def test_a_workload_has_the_same_lengths_and_new_tokens_each_time(workload, tokens):
    first, second = (serving.requests(workload, 96) for _ in range(2))
    assert [(len(p), n) for p, n in first] == [(len(p), n) for p, n in second]
    assert first[0].prompt != second[0].prompt and sum(n for _, n in first) == tokens
    assert len({tuple(prompt) for prompt, _ in first}) == {"offline": 256, "rollouts": 16}[workload]


def test_each_request_ends_at_its_own_length(tiny_model):
    kgen.patch(model := tiny_model(num_hidden_layers=1), strict=True)
    with tokens_in_forwards() as sizes:
        serving.through_generate(model, [serving.Request([5], 1), serving.Request([7, 8], 4)], 0.6)
    assert sizes == [3, 2, 1, 1]


def test_a_workload_needs_a_model_and_a_plot_needs_a_workload(kgen, tmp_path):
    assert_refused(kgen("bench", "--workload", "token"), "--model")
    assert_refused(kgen("bench", "--model", "any", "--plot", "speed.png"), "--workload")
    found = [Served(engine, "token", 4.0) for engine in ENGINES]
    plot.plot_serving(found, "a model", path := tmp_path / "speed.svg")
    assert all(engine in path.read_text() for engine in ENGINES)
