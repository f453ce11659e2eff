"""Prints the figures of docs/loading.md: the GPU memory that loading Llama 8B takes.

python docs/benchmarks/loading.py

It writes each checkpoint, of random weights, into a temporary folder.
"""

import json
import tempfile
import time
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

import kgen

CONFIG = json.loads(Path(__file__).with_name("models").joinpath("llama-8b.json").read_text())


def words(*shape):
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)


def gptq(n, k):
    tensors = {"qweight": words(k // 8, n), "qzeros": words(k // 128, n // 8)}
    groups = torch.randperm(k, dtype=torch.int32) // 128
    return tensors | {"scales": torch.rand(k // 128, n).half() / 256, "g_idx": groups}


def fp8(n, k):
    weight = (words(n, k // 4) & ~0x40404040).view(torch.float8_e4m3fn)  # without NaN
    return {"weight": weight, "weight_scale_inv": torch.rand(n // 128, k // 128) / 32}


FORMATS = {
    gptq: {"quant_method": "gptq", "bits": 4, "sym": False, "desc_act": True},
    fp8: {"quant_method": "fp8", "weight_block_size": [128, 128]},
}


def write(folder, pack):
    """With a shard for each module, so that those of one shape can share their values."""
    homes, made = {}, {}
    with torch.device("meta"):
        empty = transformers.LlamaForCausalLM(transformers.LlamaConfig(**CONFIG))
    for name, like in empty.state_dict().items():
        module = name.removesuffix(".weight")
        if module.endswith("_proj"):
            tensors = made[like.shape] = made.get(like.shape) or pack(*like.shape)
        else:
            tensors = {"weight": torch.full(like.shape, 0.02, dtype=torch.bfloat16)}
        named = {f"{module}.{role}": tensor for role, tensor in tensors.items()}
        save_file(named, folder / f"{module}.safetensors")
        homes |= dict.fromkeys(named, f"{module}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    (folder / "config.json").write_text(json.dumps(CONFIG | {"quantization_config": FORMATS[pack]}))
    return sum(path.stat().st_size for path in folder.iterdir())


def measure(pack):
    with tempfile.TemporaryDirectory() as folder:
        size = write(Path(folder), pack)
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        kgen.load(folder, device="cuda")
        seconds = time.perf_counter() - start
    allocated, reserved = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
    print(
        f"{pack.__name__}: {size / 1e9:.2f} GB in {seconds:.1f} s; at the peak, "
        f"{allocated / size:.3f} times that is allocated and {reserved / size:.3f} reserved",
        flush=True,
    )


if __name__ == "__main__":
    for pack in FORMATS:
        measure(pack)
