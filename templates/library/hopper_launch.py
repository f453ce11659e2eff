"""What the launches of Gluon kernels share."""

import functools
from typing import Any

import torch
import triton
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor as GluonDescriptor


class _GluonDescriptor(GluonDescriptor):
    def __post_init__(self) -> None:
        """Skips Triton's checks, which take microseconds. The caller has made those that vary."""


def _gluon_descriptor(
    base: torch.Tensor, shape: tuple[int, ...], strides: tuple[int, ...], *block: int
) -> Any:
    return _GluonDescriptor(base, shape, strides, *_block_form(block, base.itemsize))


@functools.cache
def _block_form(block: tuple[int, ...], itemsize: int) -> tuple[list[int], Any]:
    """Every block here has rows of a multiple of 128 bytes."""
    return list(block), gl.NVMMASharedLayout(128, 8 * itemsize, len(block))


@functools.cache
def _with_one_warp_group(tile: Any) -> Any:
    """A Gluon kernel is launched with its first warp group, and asks for the others itself."""
    return tile._replace(num_warps=4)


# Gluon is experimental and has no interpreter, so only the versions that kgen knows take it.
_KNOWS_GLUON = triton.__version__.startswith(("3.6.", "3.7.", "3.8.", "3.9."))
_RUNS_GLUON = _KNOWS_GLUON and not triton.knobs.runtime.interpret
