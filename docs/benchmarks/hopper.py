"""Prints the figures of docs/hopper.md: each Gluon kernel beside the plain one and a peer.

    python docs/benchmarks/hopper.py [FIGURE ...]

It uses the CUDA graph clock of `kgen bench`, and checks each result before it is timed. The figure
`trimul` also times cuEquivariance, if that is installed.
"""

import importlib.util
import statistics
import sys
from functools import partial

import torch
import triton
from quantized import BLOCKS, DOWN, scaled_mm

from kgen.bench import measure
from kgen.codegen import render
from kgen.kit.tensors import Tensors
from kgen.runtime import loader, timing
from kgen.specs import spec
from kgen.verify import cases

ROUNDS = 11
PRODUCT = {"family": "quantized_gemm", **DOWN}
QWEN = {"family": "moe", "hidden_size": 2048, "intermediate_size": 768, "experts": 128, "top_k": 8}
ALPHAFOLD = {"family": "trimul", "dtype": "bf16", "gate": "output"}
LATENT = {"family": "latent_attention", "page_size": 128, "early_loads": True}
GLM = LATENT | {"heads": 20, "nope_dim": 192, "value_dim": 256}
PREFILL = {"family": "prefill_attention", "kv_heads": 8}


def load(entry):
    kernel = spec.parse(entry)
    module = loader.load_source(render.render_all([kernel], {}).texts[kernel.file_name])
    return module, kernel.family.harness(kernel.parameters)


def both_bodies(entry):
    module, harness = load(entry)
    return {"Gluon": module, "plain": load(entry | {"tile": {"gluon": False}})[0]}, harness


def race(entry, sizes, peers=lambda *_: {}):
    modules, harness = both_bodies(entry)
    for size in sizes:
        workload = harness.workload(size)
        expected = cases.expect(workload.case, harness.reference(), "cuda", seed=0)
        cases.check(workload.case, modules["Gluon"], expected, "cuda", seed=0)
        del expected
        buffers = timing.Buffers(workload)
        calls = {name: buffers.calls(module) for name, module in modules.items()}
        calls |= peers(harness, size, calls["Gluon"], buffers)
        times = timing.interleaved({n: timing.GraphClock(c) for n, c in calls.items()}, ROUNDS)
        figures = (f"{name} {us:.1f} us ({us / times['Gluon']:.2f})" for name, us in times.items())
        print(f"  {size}:", ", ".join(figures), flush=True)


def cublas(harness, size, calls, buffers):
    theirs = buffers.calls(*harness.peers().values())
    for call in theirs:
        call()  # which dequantizes its weights
    return {"cuBLAS on bf16": theirs}


def torch_fp8(harness, size, calls, buffers):
    return {"_scaled_mm": [scaled_mm(*call.args) for call in calls]}


def unquantized_experts(harness, size, calls, buffers):
    module, own = load(QWEN)
    return {"kgen on bf16": timing.Buffers(own.workload(size)).calls(module)}


def cuequivariance(harness, size, calls, buffers):
    if importlib.util.find_spec("cuequivariance_torch") is None:
        return {}
    from cuequivariance_torch import triangle_multiplicative_update

    given = harness.recipe(size).arguments(Tensors("cuda"))
    weights = given["weights"]
    theirs = {"p_out_weight": weights["to_out.weight"], "g_out_weight": weights["out_gate.weight"]}
    for name, part in (("p_in", "proj"), ("g_in", "gate")):
        sides = [weights[f"{side}_{part}.weight"] for side in ("left", "right")]
        theirs[f"{name}_weight"] = torch.cat(sides)
    for name, norm in (("norm_in", "norm"), ("norm_out", "to_out_norm")):
        theirs |= {f"{name}_{part}": weights[f"{norm}.{part}"] for part in ("weight", "bias")}
    update = partial(triangle_multiplicative_update, direction="outgoing", **theirs)
    got, ours = update(given["x"], mask=given["mask"]), calls[0].func(**given)
    assert (got - ours).float().norm() < 0.03 * ours.float().norm()
    return {"cuEquivariance": [partial(update, c.args[0], mask=c.args[1]) for c in calls]}


def torch_attention(harness, size, calls, buffers):
    return {"torch": buffers.calls(*harness.peers().values())}


def memory_limit(harness, size, calls, buffers):
    floor = harness.workload(size).bytes_moved / measure.limits().bytes_per_us
    print(f"  {size}: the memory's limit {floor:.1f} us")
    return {}


def gpu_mode():
    """The competition's seven benchmarks through its entry point, on its clock."""
    rows = []
    for dim in (128, 384):
        modules, harness = both_bodies({"family": "trimul", "dim": dim})
        for workload in harness.workloads():
            arguments = workload.case.prepare(modules["Gluon"], Tensors("cuda")).args
            calls = {n: partial(m.custom_kernel, (*arguments, {})) for n, m in modules.items()}
            ours, *others = (call() for call in calls.values())
            assert all(torch.allclose(ours, each, rtol=0.02, atol=0.02) for each in others)
            clocks = {name: partial(timing.idle_call_us, call) for name, call in calls.items()}
            rows.append(timing.interleaved(clocks, 2 * ROUNDS))
            print(f"  dim {dim}, {workload.case.name}:", {n: round(t) for n, t in rows[-1].items()})
    means = {name: round(statistics.geometric_mean(row[name] for row in rows)) for name in rows[0]}
    print("  geometric mean:", means)


ROWS, TOKENS, RESIDUES = (1024, 8192), (2048, 3072, 4096, 6144, 16_384), (384, 1024)
STEPS, PROMPTS = ((1, 8192), (16, 2048), (64, 4096)), ((16, 512), (1, 8192))
FIGURES = {
    "trimul": partial(race, ALPHAFOLD, RESIDUES, cuequivariance),
    "trimul_incoming": partial(race, ALPHAFOLD | {"direction": "incoming"}, RESIDUES),
    "trimul_384": partial(race, ALPHAFOLD | {"dim": 384}, RESIDUES),
    "gpu_mode": gpu_mode,
    "fp8": partial(race, PRODUCT | BLOCKS | {"fp8_input": True}, ROWS, torch_fp8),
    "int4": partial(race, PRODUCT | {"weights": "int4"}, ROWS, cublas),
    "int8": partial(race, PRODUCT | {"weights": "int8"}, ROWS, cublas),
    "mxfp4": partial(race, PRODUCT | {"weights": "mxfp4"}, ROWS, cublas),
    "nvfp4": partial(race, PRODUCT | {"weights": "nvfp4"}, ROWS, cublas),
    "experts_int4": partial(race, QWEN | {"weights": "int4"}, TOKENS, unquantized_experts),
    "experts_fp8": partial(
        race, QWEN | {"weights": "fp8", "scale_rows": 128}, TOKENS, unquantized_experts
    ),
    "experts_mxfp4": partial(race, QWEN | {"weights": "mxfp4"}, TOKENS, unquantized_experts),
    "latent_16": partial(race, LATENT | {"heads": 16}, STEPS, memory_limit),
    "latent_20": partial(race, GLM, STEPS, memory_limit),
    "latent_128": partial(race, LATENT | {"heads": 128}, STEPS, memory_limit),
    "prefill_64": partial(race, PREFILL | {"heads": 64, "head_dim": 64}, PROMPTS, torch_attention),
    "prefill_128": partial(
        race, PREFILL | {"heads": 32, "head_dim": 128}, PROMPTS, torch_attention
    ),
    "prefill_256": partial(
        race, PREFILL | {"heads": 16, "head_dim": 256}, PROMPTS, torch_attention
    ),
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(FIGURES):
        sys.exit(f"no figure {', '.join(unknown)}; there are {', '.join(FIGURES)}")
    print(torch.cuda.get_device_name(), "with Triton", triton.__version__)
    with torch.no_grad():
        for figure in sys.argv[1:] or FIGURES:
            print(figure)
            FIGURES[figure]()
