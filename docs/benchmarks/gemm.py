"""Prints the figures of docs/gemm.md that the plot does not show.

    python docs/benchmarks/gemm.py [FIGURE ...]

It uses the CUDA graph clock of `kgen bench` and leaves out the eager ones, so it is much quicker.
Several of these can run at once: they compile side by side, and take turns to time.
"""

import random
import statistics
import sys
import time
from functools import partial
from types import SimpleNamespace

import torch

from kgen.codegen import render
from kgen.families.gemm.harness import GemmHarness
from kgen.families.gemm.reference import Builtin
from kgen.kit.tensors import Tensors
from kgen.runtime import loader, timing
from kgen.specs import spec
from kgen.tune.turns import gpu_turn
from kgen.verify import cases

ROUNDS = 15
LISTED = GemmHarness.bench_sizes
RANDOM = sorted(random.Random(0).sample(range(1, 8193), 20))
DOWN = {"n": 4096, "k": 14336}
NARROW = {"n": 1024, "k": 8192}
AS_SHIPPED = {"tile": {}}  # no pin, so cuBLAS takes the buckets that it won


def load(entry):
    """With kgen's own kernels at every size, unless the entry has its own `tile`."""
    kernel = spec.parse({"family": "gemm", "tile": {"cublas": False}, **entry})
    module = loader.load_source(render.render_all([kernel], {}).texts[kernel.file_name])
    module.warmup()
    return kernel.name, module, GemmHarness(kernel.parameters), kernel.parameters


def compiled_peer(harness, parameters, sizes):
    """Specialized to each size, and compiled before any timing starts."""
    torch._dynamo.config.recompile_limit = len(sizes) + 1
    run = torch.compile(Builtin(parameters).run, dynamic=False, fullgraph=True)
    peer, tensors = SimpleNamespace(run=run), Tensors("cuda")
    for size in sizes:
        harness.sample(size).prepare(peer, tensors)()
    return peer


def speedups(entry, sizes=LISTED):
    name, module, harness, parameters = load(entry)
    plain = parameters.epilogue == "none"
    peer = harness.peers()["cuBLAS"] if plain else compiled_peer(harness, parameters, sizes)
    times = {}
    with gpu_turn():
        for size in sizes:
            workload = harness.workload(size)
            expected = cases.expect(workload.case, harness.reference(), "cuda", seed=0)
            cases.check(workload.case, module, expected, "cuda", seed=0)
            buffers = timing.Buffers(workload)
            clocks = {i: timing.GraphClock(buffers.calls(x)) for i, x in enumerate((module, peer))}
            times[size] = tuple(timing.interleaved(clocks, ROUNDS).values())
    ratios = {size: theirs / ours for size, (ours, theirs) in times.items()}
    worst = min(ratios, key=ratios.get)
    print(
        f"{name}: {statistics.geometric_mean(ratios.values()):.3f}x "
        f"{'cuBLAS' if plain else 'torch.compile'} on the geometric mean of {len(sizes)} sizes, "
        f"and {ratios[worst]:.2f}x at worst (M = {worst})\n ",
        *(f"{size}: {ours:.1f} us {ratios[size]:.2f}x," for size, (ours, _) in times.items()),
    )


def enqueue_us(call):
    """The host's time alone: too few calls to fill the queue, and no wait for the GPU."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(100):
        call()
    return (time.perf_counter() - start) * 1e4


def host_cost(entry):
    name, module, harness, _ = load(entry)
    with gpu_turn():
        for size in (1, 16, 32, 64, 128):
            prepare, tensors = harness.sample(size).prepare, Tensors("cuda")
            calls = {"kgen": module, "F.linear": harness.peers()["cuBLAS"]}
            clocks = {k: partial(enqueue_us, prepare(x, tensors)) for k, x in calls.items()}
            ours, theirs = timing.interleaved(clocks, ROUNDS).values()
            print(f"{name}, M = {size}: {ours:.1f} us on the host, {ours / theirs:.2f}x F.linear's")


FIGURES = {
    "down": partial(speedups, DOWN),
    "shipped": partial(speedups, DOWN | AS_SHIPPED),
    "shipped_random": partial(speedups, DOWN | AS_SHIPPED, RANDOM),
    "down_bf16": partial(speedups, DOWN | {"dtype": "bf16"}),
    "random": partial(speedups, DOWN, RANDOM),
    "invariant": partial(speedups, DOWN | {"batch_invariant": True}),
    "output": partial(speedups, {"n": 4096, "k": 4096}),
    "qkv": partial(speedups, {"n": 6144, "k": 4096}),
    "gate_up": partial(speedups, {"n": 28672, "k": 4096}),
    "silu_mul": partial(speedups, {"n": 28672, "k": 4096, "epilogue": "silu_mul"}, LISTED[:39]),
    "qwen_down": partial(speedups, {"n": 3584, "k": 18944}),
    "llama2_output": partial(speedups, {"n": 5120, "k": 5120}),
    "lm_head": partial(speedups, {"n": 128256, "k": 4096}, (1, 8, 16, 32, 64, 128, 256, 972)),
    "narrow": partial(speedups, NARROW),
    "narrow_invariant": partial(speedups, NARROW | {"batch_invariant": True}),
    "host": partial(host_cost, DOWN),
    "host_output": partial(host_cost, {"n": 4096, "k": 4096}),
    "host_qkv": partial(host_cost, {"n": 6144, "k": 4096}),
    "host_gate_up": partial(host_cost, {"n": 28672, "k": 4096}),
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(FIGURES):
        sys.exit(f"no figure {', '.join(unknown)}; there are {', '.join(FIGURES)}")
    for figure in sys.argv[1:] or FIGURES:
        FIGURES[figure]()
