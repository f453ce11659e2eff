"""Times the work behind the README's figures on the installed Triton, and on others beside it.

    python docs/benchmarks/headline.py [FOLDER ...] [--only PATTERN]

Each folder holds a Triton, from `pip install --no-deps --target FOLDER triton==VERSION`. It exits
with status 1 if one of them fails, or is over 5% slower than the installed one on any row.
"""

import contextlib
import gc
import json
import math
import multiprocessing
import re
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor, wait
from functools import partial
from pathlib import Path

import click

import kgen

MODELS = Path(__file__).parent / "models"
MOST_SLOWER = 1.05


def kernel(family, sizes, rehearsal, **parameters):
    """In a CUDA graph, with its backward pass if it has one. Without sizes, the mean over all."""
    from kgen.runtime import timing
    from kgen.specs import spec

    module, parsed = kgen.jit(family, **parameters), spec.parse({"family": family, **parameters})
    harness = parsed.family.harness(parsed.parameters)
    harness, times = harness.with_gradients() or harness, {}
    for workload in map(harness.workload, sizes) if sizes else harness.workloads():
        calls = timing.Buffers(workload).calls(module)
        clock = timing.GraphClock(calls, workload.cold)
        times[workload.case.name] = statistics.median(clock() for _ in range(1 if rehearsal else 9))
    return times if sizes else {f"mean of {len(times)}": statistics.geometric_mean(times.values())}


def build(name, rehearsal):
    """With random weights. One layer compiles all that the model needs."""
    from kgen.planner import building, config

    keys = json.loads((MODELS / f"{name}.json").read_text())
    with tempfile.TemporaryDirectory() as folder:
        layers = {"num_hidden_layers": 1} if rehearsal else {}
        Path(folder, "config.json").write_text(json.dumps(keys | layers))
        return building.build(config.read(folder), "cuda")


def idle_us(call, rounds):
    from kgen.runtime import timing

    call()
    return statistics.median(timing.idle_call_us(call) for _ in range(rounds))


def generate(name, rehearsal, tokens=256):
    import torch

    model, prompt = build(name, rehearsal), torch.randint(1, 1000, (1, 512), device="cuda")
    kgen.patch(model, strict=True)
    call = partial(model.generate, prompt, max_new_tokens=tokens, eos_token_id=None)
    return {"a token": idle_us(call, 3) / tokens}


def train(name, rehearsal):
    import torch

    model, ids = build(name, rehearsal).train(), torch.randint(1000, (4, 2048), device="cuda")
    kgen.patch(model, training=True, strict=True)

    def step():
        loss = model(ids, labels=ids, use_cache=False).loss
        torch.autograd.grad(loss, list(model.parameters()))

    return {"4 x 2048 tokens": idle_us(step, 5)}


ATTENTION = {"heads": 32, "kv_heads": 8, "head_dim": 128, "page_size": 16}
EXPERTS = {"hidden_size": 2048, "intermediate_size": 768, "experts": 128, "top_k": 8}
ALPHAFOLD = {"dtype": "bfloat16", "gate": "output"}
DOWN = {"n": 4096, "k": 14336}
FIGURES = {
    "generate, Llama 1B": partial(generate, "llama-1b"),
    "generate, Llama 8B": partial(generate, "llama-8b"),
    "generate, Llama 8B in int4": partial(generate, "llama-8b-int4"),
    "generate, Llama 8B in FP8": partial(generate, "llama-8b-fp8"),
    "decode attention": partial(kernel, "decode_attention", [(1, 32768), (64, 2048)], **ATTENTION),
    "add + RMSNorm": partial(kernel, "fused_add_rmsnorm", [1, 64, 16384], hidden_size=4096),
    "GEMM": partial(kernel, "gemm", None, **DOWN),
    "int4 GEMM": partial(kernel, "quantized_gemm", [1, 16, 1024], **DOWN, weights="int4"),
    "experts": partial(kernel, "moe", [1, 16, 256, 4096], **EXPERTS, renormalize=True),
    "TriMul": partial(kernel, "trimul", [384, 1024], **ALPHAFOLD),
    "TriMul, GPU MODE's dim 128": partial(kernel, "trimul", None, dim=128),
    "TriMul, GPU MODE's dim 384": partial(kernel, "trimul", None, dim=384),
    "triangle attention": partial(kernel, "triangle_attention", [384, 1024], dtype="bfloat16"),
    "transition": partial(kernel, "transition", [384**2, 1024**2], dtype="bfloat16"),
    "circuit": partial(kernel, "circuit", [1, 8, 64], hidden_size=2918),
    "training, Llama 1B": partial(train, "llama-1b"),
    "training, RMSNorm": partial(kernel, "rmsnorm", [65536], hidden_size=4096, backward=True),
    "training, the loss": partial(
        kernel, "linear_cross_entropy", [8192], hidden_size=2048, vocab_size=128256
    ),
    "training, TriMul": partial(kernel, "trimul", [1024], **ALPHAFOLD, backward=True),
    "training, triangle attention": partial(
        kernel, "triangle_attention", [1024], dtype="bfloat16", backward=True
    ),
}


def use_triton(folder):
    sys.path[:0] = [folder] if folder else []


def describe():
    import torch
    import triton

    return torch.cuda.get_device_name(), triton.__version__


def measure(figure, rehearsal):
    import torch

    try:
        return FIGURES[figure](rehearsal)
    finally:
        gc.collect()
        torch.cuda.empty_cache()


def compare(figure, workers):
    """Prints its rows, and returns the largest ratio to the installed Triton's time."""
    try:
        found = [worker.submit(measure, figure, False).result() for worker in workers]
    except Exception as error:
        print(f"{figure}: failed with {error!r}", flush=True)
        return math.inf
    for row, first in found[0].items():
        cells = (f"{times[row]:9.1f} {times[row] / first:.2f}x" for times in found)
        print(f"{f'{figure}: {row}':<64}", *cells, flush=True)
    return max(times[row] / found[0][row] for times in found for row in times)


@click.command(help=__doc__)
@click.argument("folders", nargs=-1, type=click.Path(exists=True, file_okay=False))
@click.option("--only", default="", help="Time the figures whose names match this.")
@click.option("--processes", default=6, show_default=True, help="For each Triton, to compile in.")
def main(folders, only, processes):
    figures, tritons = [name for name in FIGURES if re.search(only, name)], [None, *folders]
    spawn = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        pools = [
            [stack.enter_context(ProcessPoolExecutor(1, spawn, use_triton, [t])) for t in tritons]
            for _ in figures[:processes]
        ]
        workers = {figure: pools[index % processes] for index, figure in enumerate(figures)}
        # All compile at once, and then each has the GPU to itself.
        wait([worker.submit(measure, f, True) for f in figures for worker in workers[f]])
        gpus, versions = zip(*(w.submit(describe).result() for w in pools[0]), strict=True)
        print(f"{f'us on {gpus[0]}':<64}", *(f"{version:>9}{'':6}" for version in versions))
        worst = max(compare(figure, workers[figure]) for figure in figures)
    sys.exit(int(worst > MOST_SLOWER))


if __name__ == "__main__":
    main()
