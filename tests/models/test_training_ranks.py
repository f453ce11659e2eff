"""Training on two processes over gloo, against one unpatched model that sees both batches."""

from ranks import run_ranks

RANK = """
import os, torch, torch.distributed as dist, transformers, kgen
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

rank = int(os.environ["RANK"])
dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=rank, world_size=2)
mesh = init_device_mesh("cpu", (2,))
ids = torch.tensor([[5, 9, 4], [7, 11, 3]])


def load(name):
    return transformers.AutoModelForCausalLM.from_pretrained(name).train()


def shard(model):
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh)
    if not model.config.tie_word_embeddings:  # as accelerate does it
        fully_shard([model.model.norm, model.lm_head], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def trained(model, call, batch):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        call(batch, labels=batch).loss.backward()
        optimizer.step()
    return [p.full_tensor() if hasattr(p, "placements") else p for p in model.parameters()]


for name, wrap, patched_first in (
    ("tied", torch.nn.parallel.DistributedDataParallel, True),
    ("tied", shard, False),
    ("untied", shard, True),
):
    plain, model = load(name), load(name)
    patch = patched_first and kgen.patch(model, training=True, strict=True)
    wrapped = wrap(model)
    patch = patch or kgen.patch(model, training=True, strict=True)
    got = trained(model, wrapped, ids[rank : rank + 1])
    torch.testing.assert_close(got, trained(plain, plain, ids), rtol=1e-3, atol=2e-5)
    assert patch.calls.total() == 2 * 7, (name, wrap, str(patch))  # a whole layer, a norm, the loss
dist.destroy_process_group()
"""


def test_ddp_and_fsdp2(tiny_model, tmp_path):
    for name in ("tied", "untied"):
        model = tiny_model("qwen3", num_hidden_layers=1, tie_word_embeddings=name == "tied")
        model.save_pretrained(tmp_path / name)
    run_ranks(RANK, tmp_path)
