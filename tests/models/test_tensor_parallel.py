"""Generated files and `generate` on tensor-parallel shards: two processes, over gloo."""

from support import run_ranks

RANK = """
import sys
import torch, torch.distributed as dist, torch.nn.functional as F
import column, norm, row

rank, device = int(sys.argv[1]), sys.argv[2]
if device == "cpu":
    from kgen.runtime import interpreter

    interpreter.mend()
dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=rank, world_size=2)
torch.manual_seed(0)
x, gate, up, down, weight = (
    torch.randn(shape).to(device) / 8 for shape in ((5, 64), (96, 64), (96, 64), (64, 96), (64,))
)
mine = slice(48 * rank, 48 * (rank + 1))
partial = row.run(column.run(x, torch.cat([gate[mine], up[mine]])), down[:, mine]).cpu()
dist.all_reduce(partial)
got = norm.run(partial.to(device), x, weight)

whole = F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)
torch.testing.assert_close(got, F.rms_norm(whole + x, (64,), weight, 1e-5))
dist.destroy_process_group()
"""


def test_a_column_split_then_a_row_split(write_kernel, tmp_path, device):
    write_kernel("gemm", n=96, k=64, dtype="fp32", epilogue="silu_mul", name="column")
    write_kernel("gemm", n=64, k=48, dtype="fp32", name="row")
    write_kernel("fused_add_rmsnorm", hidden_size=64, dtype="fp32", name="norm")
    run_ranks(lambda rank: [RANK, rank, device], tmp_path)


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
        assert kgen("init", "--model", ".", "--tp", 2).exit_code == kgen("render").exit_code == 0
    on_cpus = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    run_ranks(lambda rank: [GENERATE, *models], tmp_path, on_cpus)
