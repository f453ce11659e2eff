"""Every showcase file under NVIDIA's compute-sanitizer."""

import os
import shutil
import subprocess
import sys

import pytest
from support import ROOT

SAMPLES = """
import sys
from pathlib import Path
import torch
from kgen import header, loader
from kgen.tensors import Tensors

for path in map(Path, sys.argv[1:]):
    spec, module = header.read(path), loader.load_file(path)
    harness = spec.family.harness(spec.parameters)
    for size in harness.sample_sizes[:2]:
        harness.sample(size).prepare(module, Tensors("cuda"))()
        torch.cuda.synchronize()
print("all samples ran")
"""


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
@pytest.mark.parametrize("family", ["norm", "gemm", "trimul", "circuit"])
def test_it_finds_nothing(family, tool):
    paths = sorted(ROOT.glob(f"generated/*{family}_*.py"))
    assert paths
    # Only our kernels, not torch's or cuBLAS's.
    options = ["--tool", tool, "--error-exitcode", "9", "--kernel-name", "regex=^[a-z_]+_kernel$"]
    done = subprocess.run(
        ["compute-sanitizer", *options, sys.executable, "-c", SAMPLES, *paths],
        # Without the cache each tensor is its own allocation, whose edges the sanitizer knows.
        env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and "all samples ran" in done.stdout, done.stdout + done.stderr
