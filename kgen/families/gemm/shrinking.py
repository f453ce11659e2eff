"""Lets the interpreter run a file on a smaller N and K, since a real B takes it many seconds.

The smaller sizes are divided by exactly the same tiles as the real ones, so they need the same
masks.
"""

import math
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from types import ModuleType
from typing import TypeVar

import triton

from kgen.families.gemm.parameters import Product
from kgen.families.gemm.tile import LONGEST_STEP, WIDTHS
from kgen.kit.derived import subject
from kgen.kit.harness import Implementation

ProductT = TypeVar("ProductT", bound=Product)


def affordable(parameters: ProductT) -> ProductT:
    """The same parameters, unless this process interprets kernels."""
    if not triton.knobs.runtime.interpret:
        return parameters
    columns = _smallest_like(parameters.columns, math.lcm(*WIDTHS), least=256)
    k = _smallest_like(parameters.k, LONGEST_STEP, least=LONGEST_STEP + 1)
    return replace(parameters, n=columns * parameters.products, k=k)


def narrow(parameters: ProductT) -> ProductT:
    """A few tiles across, which is enough to try values and layouts. It may need other masks."""
    small = affordable(parameters)
    return replace(small, n=_smallest_like(small.columns, 128, least=129) * small.products)


def resized(implementation: Implementation, parameters: Product) -> AbstractContextManager[None]:
    """Give a generated module these sizes. The reference takes any."""
    if not isinstance(implementation, ModuleType):
        return nullcontext()
    return subject.resized(implementation, parameters.signature.sizes)


def _smallest_like(size: int, period: int, least: int) -> int:
    alike = (s for s in range(least, size) if math.gcd(s, period) == math.gcd(size, period))
    return next(alike, size)
