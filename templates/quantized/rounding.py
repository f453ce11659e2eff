"""Device functions that round activations to FP8."""

import triton
import triton.language as tl


@triton.jit
def _scaled_for_fp8(groups):
    """Each row of float32 `groups` brought within 448 = 1.75 * 2^8, and the scales that undo that.

    A scale is the least power of two that does. So it scales exactly and is never zero. It is
    infinite for a group that holds an infinity.
    """
    largest = tl.max(tl.abs(groups), axis=1, keep_dims=True).to(tl.int32, bitcast=True)
    exponent = tl.maximum((largest + 0x1FFFFF) >> 23, 9)
    scales = (exponent << 23).to(tl.float32, bitcast=True) * 2.0**-8
    return groups * ((262 - exponent) << 23).to(tl.float32, bitcast=True), scales


@triton.jit
def _fp8_octets(values):
    """The bytes of the nearest e4m3 numbers, of float32 ones within its range."""
    if tl.target_info.cuda_capability_geq(8, 9):
        return values.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        bits = (values * 2.0**-120).to(tl.uint32, bitcast=True)  # with e4m3's exponent
        nearest = ((bits & 0x7FFFFFFF) + 0x7FFFF + (bits >> 20 & 1)) >> 20
        return (tl.minimum(nearest, 0x7F) | bits >> 24 & 0x80).to(tl.uint8)
