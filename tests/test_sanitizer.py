"""Generated files under NVIDIA's compute-sanitizer."""

import os
import shutil
import subprocess
import sys
from functools import partial

import pytest
from support import ROOT

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer"),
]
both_tools = pytest.mark.parametrize("tool", ["memcheck", "racecheck"])

SAMPLES = """
import sys
from pathlib import Path
import torch
from kgen.specs import header
from kgen.runtime import loader
from kgen.kit.tensors import Tensors

for path in map(Path, sys.argv[3:]):
    spec, module = header.read(path), loader.load_file(path)
    # It reports every kernel with specialized warps, as the last test shows.
    if sys.argv[2] == "racecheck" and "warp_specialize" in path.read_text():
        module._RUNS_GLUON = False
    harness = spec.family.harness(spec.parameters)
    harness = harness.with_gradients() or harness
    for size in harness.sample_sizes[: int(sys.argv[1])]:
        harness.sample(size).prepare(module, Tensors("cuda"))()
        torch.cuda.synchronize()
print("all samples ran")
"""

# Under racecheck, cuBLAS's own 16-bit kernels can end in an illegal access, even without ours.
PRODUCTS_IN_FLOAT32 = """
import torch

def in_float32(product):
    def call(*operands, out, out_dtype=None, **scalars):
        return out.copy_(product(*(each.float() for each in operands), **scalars))
    return call

torch.mm, torch.bmm, torch.addmm = map(in_float32, (torch.mm, torch.bmm, torch.addmm))
"""


@both_tools
@pytest.mark.parametrize("family", ["norm", "gemm", "trimul", "circuit"])
def test_the_showcase_is_clean(family, tool):
    assert_clean(tool, sorted(ROOT.glob(f"generated/*{family}_*.py")), samples=2)


@both_tools
def test_a_persistent_gemm_and_its_split_last_wave_are_clean(tool, write_kernel):
    """With a short K, since the sanitizer is slow."""
    assert_clean(tool, [write_kernel("gemm", n=4096, k=2048).path], samples=3)


@both_tools
def test_a_decode_steps_kernels_are_clean(tool, write_kernel):
    heads = {"heads": 14, "kv_heads": 2, "head_dim": 96, "rope": "halves", "qk_norm": "head"}
    kernels = [
        write_kernel("decode_attention", **heads, append=True, early_loads=True),
        write_kernel("decode_attention", **heads, append=True, page_size=16),
        write_kernel("rope", **heads),
        write_kernel("sampling", vocab_size=5000),
        write_kernel("gemm", n=300, k=1100, prologue="rmsnorm", early_loads=True),
    ]
    assert_clean(tool, [kernel.path for kernel in kernels], samples=2)


@both_tools
def test_the_kernels_of_many_sequences_are_clean(tool, write_kernel):
    heads = {"heads": 14, "kv_heads": 2, "head_dim": 96, "page_size": 128}
    kernels = [
        write_kernel("decode_attention", **heads, page_table=True, append=True, early_loads=True),
        write_kernel("prefill_attention", **heads),
        write_kernel("lora", k=1100, rank=24, adapters=3, prologue="rmsnorm"),
        write_kernel("lora", k=1100, rank=8, adapters=2, epilogue="silu_mul"),
    ]
    assert_clean(tool, [kernel.path for kernel in kernels], samples=3)


@both_tools
def test_latent_attention_is_clean(tool, write_kernel):
    assert_clean(tool, [write_kernel("latent_attention", heads=20, page_size=64).path], samples=3)


@both_tools
def test_a_streamed_trimul_is_clean(tool, write_kernel):
    assert_clean(tool, [write_kernel("trimul", dim=384).path], samples=2)


@both_tools
def test_a_pairformers_kernels_are_clean(tool, write_kernel):
    kernels = [write_kernel("triangle_attention", node="ending"), write_kernel("transition")]
    assert_clean(tool, [kernel.path for kernel in kernels], samples=3)


@both_tools
def test_packed_weights_and_experts_are_clean(tool, write_kernel):
    product = {"n": 384, "k": 2048}
    experts = {"hidden_size": 256, "intermediate_size": 128, "experts": 8, "top_k": 2}
    kernels = [
        write_kernel("quantized_gemm", **product, weights="int4", zero_points=True),
        write_kernel("quantized_gemm", **product, weights="fp8", fp8_activations=True),
        write_kernel("moe", **experts),
        write_kernel("moe", **experts, weights="int4"),
        write_kernel("moe", **experts, weights="int4", act_order=True, down_group_size=32),
    ]
    assert_clean(tool, [kernel.path for kernel in kernels], samples=3)


def test_the_gluon_kernels_keep_to_their_memory(write_kernel):
    """Pinned, so that small samples take them. TriMul's are in the showcase and just above."""
    write = partial(write_kernel, tile={"gluon": True})
    product = {"n": 384, "k": 1024, "dtype": "bf16"}
    experts = {"hidden_size": 704, "intermediate_size": 320, "experts": 4, "top_k": 2}
    kernels = [
        write("quantized_gemm", **product, weights="int4"),
        write("quantized_gemm", **product, weights="fp8", scale_rows=128, fp8_activations=True),
        write("moe", **experts, weights="mxfp4"),
        write("prefill_attention", heads=10, kv_heads=2, head_dim=128),
    ]
    assert_clean("memcheck", [kernel.path for kernel in kernels], samples=3)


@both_tools
def test_a_decoders_backward_passes_are_clean(tool, write_kernel):
    write = partial(write_kernel, backward=True)
    head = {"hidden_size": 72, "vocab_size": 5001}
    kernels = [
        write("fused_add_rmsnorm", hidden_size=1100, residual="return"),
        write("layernorm", hidden_size=9000),
        write("rope", heads=14, kv_heads=2, head_dim=96, qk_norm="head"),
        write("gemm", n=304, k=1104, prologue="rmsnorm", epilogue="silu_mul"),
        write("linear_cross_entropy", **head, chunks="vocabulary"),
        write("linear_cross_entropy", **head, chunks="tokens"),
    ]
    assert_clean(tool, [kernel.path for kernel in kernels], samples=3)


@both_tools
@pytest.mark.parametrize("family", ["trimul", "triangle_attention", "transition"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_pair_modules_backward_pass_is_clean(family, dtype, tool, write_kernel):
    kernel = write_kernel(family, dtype=dtype, compute_dtype=dtype, backward=True)
    assert_clean(tool, [kernel.path], samples=2)


def test_racecheck_reports_even_a_plainly_right_handover():
    """When this fails, the tool has learnt Gluon's barriers, and should watch our kernels too."""
    done = sanitized("racecheck", ROOT / "tests/handover.py")
    assert "handed over" in done.stdout, done.stdout + done.stderr
    assert "Race reported" in done.stdout


def assert_clean(tool, paths, samples):
    assert paths
    script = PRODUCTS_IN_FLOAT32 + SAMPLES if tool == "racecheck" else SAMPLES
    done = sanitized(tool, "-c", script, str(samples), tool, *paths)
    assert done.returncode == 0 and "all samples ran" in done.stdout, done.stdout + done.stderr


def sanitized(tool, *arguments):
    # Only our kernels, not torch's or cuBLAS's.
    options = ["--tool", tool, "--error-exitcode", "9", "--kernel-name", "regex=^[a-z_]+_kernel$"]
    # Triton 3.9 tries a call that older drivers refuse. Any error that matters raises in Python.
    options += ["--report-api-errors", "no"]
    path = os.pathsep.join(sys.path)  # with the Triton that is being tested
    return subprocess.run(
        ["compute-sanitizer", *options, sys.executable, *arguments],
        # Without the cache each tensor is its own allocation, whose edges the sanitizer knows.
        env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
