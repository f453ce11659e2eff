"""Random packed weights and scales, for the harnesses of the families that read them."""

import functools
import math

import torch

from kgen.kit import tensors as kinds
from kgen.kit.tensors import Values
from kgen.patcher.quantized.scheme import Scheme

# Of the values in a weight, before its last scale.
SPREADS = {"int4": 5.0, "int8": 75.0, "fp8": 64.0, "mxfp4": 3.0, "nvfp4": 300.0}


def fp8_weights(empty: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    return empty.normal_(0, SPREADS["fp8"], generator=generator).clamp_(-448, 448)


def weights(scheme: Scheme) -> Values:
    return kinds.random_words if scheme.in_words else fp8_weights


@functools.cache
def fp4_scales(weights: str, size: float) -> Values:
    """Bytes. MXFP4's make weights of about this size, and NVFP4's are from 8 to 256."""
    middle = 127 + round(math.log2(size / SPREADS[weights]))
    return kinds.integers(*((middle - 2, middle + 2) if weights == "mxfp4" else (0x50, 0x79)))
