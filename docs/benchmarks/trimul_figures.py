"""The figures of `low_memory` in ../trimul.md.

Render trimul.toml first. Needs a GPU with 24 GiB.
"""

import statistics
from functools import partial
from pathlib import Path

import torch

from kgen.kit.tensors import Tensors
from kgen.runtime import loader, timing
from kgen.specs import header

BUILD = Path(__file__).parents[2] / "build/trimul"


def load(name):
    path = BUILD / f"{name}.py"
    return loader.load_file(path), header.read(path)


def idle_us(call, repeats=25):
    call()
    return statistics.median(timing.idle_call_us(call) for _ in range(repeats))


def print_memory(name, n):
    module, spec = load(name)
    p = spec.parameters
    weights = module.pack(spec.family.harness(p).recipe(1).arguments(Tensors("cuda"))["weights"])
    x = torch.randn(1, n, n, p.dim, dtype=getattr(torch, p.dtype), device="cuda")
    mask = torch.ones(1, n, n, device="cuda")
    for low_memory in (False, True):
        call = partial(module.run, x, mask, weights, low_memory=low_memory)
        time_us = idle_us(call, repeats=5)
        torch.cuda.reset_peak_memory_stats()
        y = call()
        extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        del y
        tensors = extra / (n * n * p.hidden_dim * p.compute_dtype.itemsize)
        print(f"{name}, N = {n}, {low_memory=}: {time_us:.0f} us, {tensors:.2f} tensors")


if __name__ == "__main__":
    print_memory("trimul_d128_h128_bf16_output", 1024)
    print_memory("trimul_d128_h128_bf16_output", 4096)
    print_memory("trimul_d384_h128_fp32", 1024)
