"""What `kgen bench --model` finds out without a clock."""

import torch

import kgen
from kgen.bench.generation import open_step, snapshot_of, step_bytes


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
