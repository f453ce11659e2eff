"""What `kgen bench --model` finds out without a clock."""

import torch

import kgen
from kgen.bench.generation import open_step, snapshot_of


@torch.no_grad()
def test_a_steps_floor_counts_the_cache_and_all_weights_but_the_embedding(tiny_model, device):
    model = tiny_model()
    batch, tokens, layers, heads, head_dim = 3, 7, 2, 2, 32
    with kgen.patch(model, strict=True):
        _, read = open_step(snapshot_of(model), torch.ones(batch, tokens, device=device).long())

    weights = sum(p.nbytes for name, p in model.named_parameters() if "embed" not in name)
    assert read == weights + 2 * layers * batch * heads * tokens * head_dim * torch.float32.itemsize
