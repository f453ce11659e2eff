"""Prints the times of one product in docs/quantized.md.

    python docs/benchmarks/quantized.py [FORMAT ...]

It uses the CUDA graph clock of `kgen bench`, and checks each result before it is timed.
"""

import statistics
import sys
from functools import partial

import torch

import kgen
from kgen.families.quantized_gemm.harness import QuantizedHarness
from kgen.families.quantized_gemm.reference import to_fp8
from kgen.runtime import timing
from kgen.specs import spec
from kgen.verify import cases

ROUNDS = 9
DOWN = {"n": 4096, "k": 14336, "dtype": "bf16"}
BLOCKS = {"weights": "fp8", "scale_rows": 128, "fp8_activations": True}
FORMATS = {"int4": {"weights": "int4"}, "fp8": BLOCKS, "fp8_input": BLOCKS | {"fp8_input": True}}


def scaled_mm(A, *others):
    """A call of `torch._scaled_mm` on this product, with its input rounded beforehand."""
    *given, B, scales = others
    A, a_scales = (A, *given) if given else to_fp8(A)
    by_columns = a_scales.T.contiguous().T
    return partial(torch._scaled_mm, A, B.T, by_columns, scales.T, out_dtype=torch.bfloat16)


def times(module, harness, size):
    workload = harness.workload(size)
    expected = cases.expect(workload.case, harness.reference(), "cuda", seed=0)
    cases.check(workload.case, module, expected, "cuda", seed=0)
    buffers = timing.Buffers(workload)
    calls = {"kgen": buffers.calls(module)}
    if harness.parameters.weights != "fp8":
        calls["bf16 cuBLAS"] = buffers.calls(*harness.peers().values())
        for call in calls["bf16 cuBLAS"]:
            call()  # which dequantizes its weights
    elif size % 4 == 0:  # it takes no others
        calls["_scaled_mm"] = [scaled_mm(*call.args) for call in calls["kgen"]]
    clocks = {name: timing.GraphClock(each) for name, each in calls.items()}
    return timing.interleaved(clocks, ROUNDS)


def compare(name, module):
    entry = {"family": "quantized_gemm", **DOWN, **FORMATS[name]}
    harness, speedups = QuantizedHarness(spec.parse(entry).parameters), []
    for size in harness.bench_sizes:
        found = times(module, harness, size)
        ours, *theirs = found.values()
        speedups += [each / ours for each in theirs]
        figures = [f"{who} {us:.1f} us" for who, us in found.items()]
        print(f"{name}, M = {size}:", *figures, *(f"{us / ours:.2f}x" for us in theirs), flush=True)
    print(f"{name}: {statistics.geometric_mean(speedups):.2f}x on the geometric mean")


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(FORMATS):
        sys.exit(f"no format {', '.join(unknown)}; there are {', '.join(FORMATS)}")
    for name in sys.argv[1:] or FORMATS:
        compare(name, kgen.jit("quantized_gemm", **DOWN, **FORMATS[name]))
