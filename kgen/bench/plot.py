"""Draws each kernel's speed against its peers, or each engine's on some workloads."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kgen.bench.results import CUBLAS_NOTE, ENGINES, WORKLOADS, Result, Served
from kgen.kit.errors import KgenError

_FORMATS = (".png", ".svg", ".pdf")


def check_can_plot(path: Path) -> None:
    """Called first, so that a slip here does not waste a whole benchmark."""
    if importlib.util.find_spec("matplotlib") is None:
        raise KgenError("--plot needs matplotlib; install it, or kgen's `plot` extra")
    if path.suffix.lower() not in _FORMATS:
        raise KgenError(f"{path}: --plot needs a name that ends in {', '.join(_FORMATS)}")
    if not path.parent.is_dir():
        raise KgenError(f"{path.parent}: is not a folder")


def plot(results: Sequence[Result], gpu: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.4 * len(results)), layout="constrained")
    for index, result in enumerate(results, start=1):
        axes = figure.add_subplot(len(results), 1, index)
        labels = [row.label for row in result.rows]
        for peer in result.peers:
            speedups = [row.speedup(peer) for row in result.rows]
            label = f"over {peer} (geometric mean {result.mean_speedup(peer):.2f}x)"
            axes.plot(labels, speedups, marker="o", markersize=4, label=label)
        axes.axhline(1, color="black", linewidth=1)
        axes.set_title(f"{result.name} on {gpu}", loc="left")
        axes.set_ylabel("speed-up in a CUDA graph")
        axes.tick_params(axis="x", labelrotation=90 if len(labels) > 8 else 0, labelsize=8)
        if any(row.cublas for row in result.rows):
            axes.set_xlabel(CUBLAS_NOTE)
        axes.grid(alpha=0.3)
        if result.peers:
            axes.legend()
    _save(figure, path)


def plot_serving(found: Sequence[Served], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    workloads = list(dict.fromkeys(each.workload for each in found))
    figure = Figure(figsize=(2.6 * len(workloads) + 0.4, 2.8), layout="constrained")
    figure.suptitle(title, x=0.01, horizontalalignment="left")
    for index, workload in enumerate(workloads, start=1):
        axes = figure.add_subplot(1, len(workloads), index)
        own = [each for each in found if each.workload == workload]
        colors = [f"C{ENGINES.index(each.engine)}" for each in own]
        bars = axes.bar([each.engine for each in own], [each.value for each in own], color=colors)
        axes.bar_label(bars, [each.shown for each in own])
        axes.set_title(f"{workload}: {WORKLOADS[workload]}", fontsize=9)
        axes.tick_params(axis="x", labelsize=9, labelrotation=20 if len(own) > 2 else 0)
        axes.set_yticks([])
        axes.margins(y=0.12)
        axes.spines[["left", "right", "top"]].set_visible(False)
    _save(figure, path)


def _save(figure: Any, path: Path) -> None:
    try:
        figure.savefig(path, dpi=110)
    except OSError as error:
        raise KgenError(f"{path}: cannot write it: {error.strerror}") from None
