"""Generated files and `generate` on tensor-parallel shards: two processes, over gloo."""

from ranks import run_ranks

RANK = """
import os
import torch, torch.distributed as dist, torch.nn.functional as F
import column, norm, row

from kgen.runtime import interpreter

interpreter.mend()
rank = int(os.environ["RANK"])
dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=rank, world_size=2)
torch.manual_seed(0)
x, gate, up, down, weight = (
    torch.randn(shape) / 8 for shape in ((5, 64), (96, 64), (96, 64), (64, 96), (64,))
)
mine = slice(48 * rank, 48 * (rank + 1))
partial = row.run(column.run(x, torch.cat([gate[mine], up[mine]])), down[:, mine]).cpu()
dist.all_reduce(partial)
got = norm.run(partial, x, weight)

whole = F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)
torch.testing.assert_close(got, F.rms_norm(whole + x, (64,), weight, 1e-5))
dist.destroy_process_group()
"""


def test_a_column_split_then_a_row_split(write_kernel, tmp_path):
    write_kernel("gemm", n=96, k=64, dtype="fp32", epilogue="silu_mul", name="column")
    write_kernel("gemm", n=64, k=48, dtype="fp32", name="row")
    write_kernel("fused_add_rmsnorm", hidden_size=64, dtype="fp32", name="norm")
    run_ranks(RANK, tmp_path)


GENERATE = """
import os, sys, torch, torch.distributed as dist, transformers, kgen
from transformers.distributed import DistributedConfig

rank = int(os.environ["RANK"])
dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=rank, world_size=2)
ids = torch.tensor([[0, 0, 5, 9], [7, 11, 3, 8]])
options = {"attention_mask": ids != 0, "max_new_tokens": 3, "do_sample": False}
options |= {"return_dict_in_generate": True, "output_logits": True}
for name in sys.argv[1:]:
    load = transformers.AutoModelForCausalLM.from_pretrained
    expected = load(name).generate(ids, **options)
    model = load(name, distributed_config=DistributedConfig(tp_size=2))
    patch = kgen.patch(model, f"{name}/generated")
    got = model.generate(ids, **options)
    assert torch.equal(got.sequences, expected.sequences), name
    torch.testing.assert_close(got.logits, expected.logits, rtol=1e-3, atol=1e-3)
    attention = [n for kernel, n in patch.calls.items() if kernel.startswith("decode_attention")]
    assert attention == [4] and not patch.fallbacks, (name, str(patch))
    unpadded = options | {"attention_mask": None, "max_new_tokens": 1}
    got = model.generate(ids[1:], **unpadded).logits[0]
    torch.testing.assert_close(got, expected.logits[0][1:], rtol=1e-3, atol=1e-3)
    if name == "llama":
        paged = model.generate(ids, attention_mask=ids != 0, max_new_tokens=3)
        assert torch.equal(paged, expected.sequences) and any("page" in k for k in patch.calls)
        patch.undo()
        with torch.autocast("cpu", torch.bfloat16):  # transformers' loop takes float32 shards
            own = {"attention_mask": ids != 0, "max_new_tokens": 2}
            expected, patch = model.generate(ids, **own), kgen.patch(model)
            assert torch.equal(model.generate(ids, **own), expected) and patch.fallbacks
dist.destroy_process_group()
"""


def test_generate_runs_on_transformers_shards(tiny_model, kgen, tmp_path, monkeypatch):
    """Between them, these have each kind of split, biases on both kinds, and a tied head."""
    models = {
        "llama": {"attention_bias": True, "mlp_bias": True},
        "qwen3": {"tie_word_embeddings": True},
        "phi3": {},
        "olmo2": {},
    }
    for name, options in models.items():
        tiny_model(name, **options).save_pretrained(tmp_path / name)
        monkeypatch.chdir(tmp_path / name)
        assert (
            kgen("init", "--model", ".", "--tp", 2, *["--paged"] * (name == "llama")).exit_code == 0
        )
        assert kgen("render").exit_code == 0
    run_ranks(GENERATE, tmp_path, *models)


UNEVEN = """
import datetime, os, torch, torch.distributed as dist, transformers, kgen
from transformers.distributed import DistributedConfig
from kgen.patcher.engine import session, store

rank, patience = int(os.environ["RANK"]), datetime.timedelta(seconds=120)
files = dist.FileStore("store", 2)
dist.init_process_group("gloo", store=files, rank=rank, world_size=2, timeout=patience)
load, ids = transformers.AutoModelForCausalLM.from_pretrained, torch.tensor([[7, 11, 3]])
expected = load("model").generate(ids, max_new_tokens=3)
options = {"max_new_tokens": 9, "eos_token_id": int(expected[0, -1])}
model = load("model", distributed_config=DistributedConfig(tp_size=2))
patch = kgen.patch(model, strict=True)

class Streamer:
    put = end = lambda *arguments: None

released, release = [], session.Session.release
session.Session.release = lambda self: released.append(release(self))
store._KEPT_SHARE, store._SPARE_SHARE = 100, 1e-6
# Left to itself, the first rank would have no room for the step past the end, or wait before it.
for room, streamer in ((2, None), (8, Streamer())):
    store._FEWEST_STEPS = 8 if rank else room
    got = model.generate(ids, **options, streamer=None if rank else streamer)
    assert torch.equal(got, expected)
    dist.all_gather_object(calls := [None, None], patch.calls)
    assert calls[0] == calls[1], calls
assert len(released) == 2  # no graph stays, since it would keep the group from ending
dist.destroy_process_group()
"""


def test_ranks_that_differ_issue_the_same_collectives(tiny_model, tmp_path):
    tiny_model(num_hidden_layers=1).save_pretrained(tmp_path / "model")
    run_ranks(UNEVEN, tmp_path)
