"""kgen renders, verifies and tunes standalone Triton kernels."""

from kgen.errors import KgenError

__all__ = ["KgenError"]
