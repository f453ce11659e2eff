"""Device functions that several families use."""

import triton
import triton.language as tl


@triton.jit
def _prefetch(pointers):
    """Bring cache lines into L2. Unlike a load, this is safe while another kernel writes them."""
    tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [pointers], tl.int32, False, 1)


@triton.jit
def _approximate_tanh(x):
    """One instruction on NVIDIA GPUs, and good to about 11 bits."""
    return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)
