"""The figures in ../pairformer.md: Boltz's modules as they are, with cuEquivariance, and patched.

Needs a GPU with 80 GB, matplotlib, boltz, cuequivariance-torch and cuequivariance-ops-torch.
"""

import copy
import math
from functools import partial
from pathlib import Path

import torch
from boltz.data.const import chunk_size_threshold
from boltz.model.layers.pairformer import PairformerNoSeqLayer
from matplotlib.figure import Figure

import kgen
from kgen.runtime import timing

DIM, PROTEIN = 128, 250
MODULE_SIZES = (256, 384, 512, 768, 1001, 1024)
LAYER_SIZES = (256, 384, 512, 768, 1024, 2048, 3072, 4096)
MODULES = ("tri_mul_out", "tri_mul_in", "tri_att_start", "tri_att_end", "transition_z")
PLOT = Path(__file__).parents[1] / "pairformer.png"
LONG_CALL_US = 100_000  # beside which the host's work is nothing, so it needs no graph


def random_layer():
    """Boltz starts its last layers at zero, which would make any kernel look right."""
    torch.manual_seed(0)
    layer = PairformerNoSeqLayer(DIM)
    for weight in layer.parameters():
        weight.data = torch.randn_like(weight) * weight.shape[-1] ** (0.5 - weight.dim() / 2)
    return layer.cuda().eval()


def contenders(layer):
    """Each one's layer, and its value of `use_kernels`."""
    patched = copy.deepcopy(layer)
    kgen.patch(patched, strict=True)
    return {"Boltz": (layer, False), "cuEquivariance": (layer, True), "kgen": (patched, True)}


def inputs(n, dtype):
    return torch.randn(1, n, n, DIM, dtype=dtype, device="cuda"), torch.ones(1, n, n, device="cuda")


def print_modules():
    layers = contenders(random_layer().bfloat16())
    del layers["Boltz"]  # its own TriMul cannot have bfloat16 weights
    for name in MODULES:
        for n in MODULE_SIZES:
            z, mask = inputs(n, torch.bfloat16)
            clocks = {}
            for contender, (layer, use_kernels) in layers.items():
                call = partial(getattr(layer, name), z)
                if name != "transition_z":
                    call = partial(call, mask=mask.bfloat16(), use_kernels=use_kernels)
                clocks[contender] = timing.GraphClock([call], cold=False)
            times = timing.interleaved(clocks, rounds=7)
            print(f"{name}, N = {n}:", ", ".join(f"{c} {us:.0f} us" for c, us in times.items()))


def as_boltz_calls_it(layer, use_kernels, z, mask):
    chunk = 128 if z.shape[1] > chunk_size_threshold else 512
    with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
        return layer(z, mask, chunk, use_kernels=use_kernels)


def measure(forward, n, protein, update):
    """Time, peak memory, and the relative error on a protein that is padded in front to N."""
    z, mask = inputs(n, torch.float32)
    own = (slice(None), slice(-PROTEIN, None), slice(-PROTEIN, None))
    z[own], padded = protein, torch.zeros_like(mask)
    padded[own] = 1
    torch.cuda.reset_peak_memory_stats()
    error = (forward(z, padded)[own] - protein - update).norm() / update.norm()
    gib = torch.cuda.max_memory_allocated() / 2**30

    call = partial(forward, z, mask)
    time_us = timing.idle_call_us(call)
    if time_us < LONG_CALL_US:
        (time_us,) = timing.interleaved({n: timing.GraphClock([call], cold=False)}, 7).values()
    return time_us / 1e3, gib, error.item()


def layer_figures():
    layer, (protein, mask) = random_layer(), inputs(PROTEIN, torch.float32)
    update = layer(protein, mask) - protein
    figures = {}
    for name, contender in contenders(layer).items():
        for n in LAYER_SIZES:
            torch.cuda.empty_cache()
            try:
                ms, gib, error = measure(partial(as_boltz_calls_it, *contender), n, protein, update)
            except torch.OutOfMemoryError:
                ms = gib = error = math.nan
            print(f"layer, {name}, N = {n}: {ms:.3f} ms, {gib:.2f} GiB, error {error:.4f}")
            figures.setdefault(name, []).append((ms, gib))
    return figures


def plot(figures, gpu):
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    figure.suptitle(f"Boltz's PairformerNoSeqLayer on {gpu}. A line ends where memory does.")
    labels = ("time (ms)", "peak memory (GiB)")
    for column, (axes, label) in enumerate(zip(figure.subplots(1, 2), labels, strict=True)):
        for name, rows in figures.items():
            axes.loglog(LAYER_SIZES, [row[column] for row in rows], marker="o", label=name)
        axes.set(xlabel="N", ylabel=label)
        axes.set_xticks(LAYER_SIZES, map(str, LAYER_SIZES), fontsize=8)
        axes.set_xticks([], minor=True)
        axes.yaxis.set_major_formatter("{x:g}")
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(PLOT, dpi=100)


if __name__ == "__main__":
    with torch.no_grad():
        plot(layer_figures(), torch.cuda.get_device_name())
        print_modules()
