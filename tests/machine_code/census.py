"""Counts what is slow in the code that a Triton makes of the showcase and of kernels.toml.

    python tests/machine_code/census.py FOLDER [FOLDER ...]

Each folder holds a Triton. The largest count among them goes into limits.json.
"""

import contextlib
import json
import os
import re
import sys
from pathlib import Path
from unittest import mock

from kgen.codegen.render import render_all
from kgen.kit import targets
from kgen.runtime.worker import InWorker, Worker
from kgen.specs import manifest

HERE = Path(__file__).parent
LIMITS = HERE / "limits.json"
MANIFESTS = (HERE.parents[1] / "pyproject.toml", HERE / "kernels.toml")
SPECS = {spec.name: spec for path in MANIFESTS for spec in manifest.load(path).specs}
H100 = targets.find("h100")

# In PTX. Triton's own IR also lists the layout conversions that move nothing.
INSTRUCTIONS = {
    "narrow loads": r"ld\.global(?!\S*\.(v4\.b32|v2\.b64))|cp\.async\.ca\S* .*, 0x[48]\b",
    "shared stores": r"st\.shared|stmatrix",
    "shuffles": r"shfl\.sync",
    "barriers": r"bar(rier)?\.sync",
}
# By family, where the two ends of its benchmark's sizes would miss a design or cost too much.
SIZES = {
    "gemm": (1, 64, 2048),
    "quantized_gemm": (1, 16, 1024),
    "moe": (1, 16, 4096),
    "linear_cross_entropy": (512,),
    "gated_delta_net": (1, (1, 8192), (16, 512)),
    "trimul": (384,),
    "triangle_attention": (384,),
}


def count(name):
    """In a compiler's worker: yields each launch of this entry, and its counts."""
    from kgen.kit.tensors import Tensors
    from kgen.runtime import loader
    from kgen.verify import compiler

    spec = SPECS[name]
    module = loader.load_source(render_all([spec], {}).texts[spec.file_name])
    harness = spec.family.harness(spec.parameters)
    harness, seen = harness.with_gradients() or harness, set()
    for size in SIZES.get(spec.family.name, (harness.bench_sizes[0], harness.bench_sizes[-1])):
        with (
            compiler.pretending(H100),
            loader.steered(module, H100),
            mock.patch.object(
                module, "_multiprocessors", lambda _: H100.multiprocessors, create=True
            ),
        ):
            with compiler.recorded_launches() as compilations:
                harness.workload(size).case.prepare(module, Tensors("cpu", fill=False))()
            kernels = [compile() for compile in compilations]
        for place, kernel in enumerate(kernels):
            if kernel not in seen:
                seen.add(kernel)
                found = {n: len(re.findall(i, kernel.asm["ptx"])) for n, i in INSTRUCTIONS.items()}
                spilled = {"spilled bytes": compiler.resources(kernel).spilled}
                if "gluon" in kernel.name:  # short of registers, ptxas waits after every wgmma
                    code = compiler.dumped(kernel, "-sass")  # Triton's own ends early before 3.8
                    found["waits for dots"] = code.count("WARPGROUP.DEPBAR")
                yield f"{name}, size {size}, launch {place}: {kernel.name}", spilled | found


@contextlib.contextmanager
def compiling(*folders):
    """Gives a function from an entry's name to its counts, by a Triton in these folders if any."""
    path = os.pathsep.join((*folders, str(HERE), *sys.path))
    with mock.patch.dict(os.environ, PYTHONPATH=path), Worker("compiler") as worker:
        yield lambda name: dict(worker.stream(InWorker("census:count"), name))


def record(folders):
    most = {}
    for folder in folders:
        with compiling(folder) as census:
            for name in SPECS:
                for launch, counts in census(name).items():
                    known = most.get(launch, counts)
                    most[launch] = {key: max(counts[key], known[key]) for key in counts}
    rows = (f"  {json.dumps(launch)}: {json.dumps(counts)}" for launch, counts in most.items())
    LIMITS.write_text("{\n" + ",\n".join(rows) + "\n}\n")


if __name__ == "__main__":
    record(sys.argv[1:] or sys.exit(__doc__))
