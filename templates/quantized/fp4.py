"""Device functions that turn FP4 (e2m1) weights into numbers. They are packed as int4 is."""

import triton
import triton.language as tl

from .unpacking import _as_mantissa


@triton.jit
def _fp4_pairs(words, FIELD: tl.constexpr):
    """One nibble of both halves of each word, as the bits of two bfloat16: its value over 2^126.

    One product makes two copies of a nibble, of which 0x81C0 masks the sign and the magnitude.
    """
    SHIFT: tl.constexpr = FIELD % 2 * 4
    nibbles = (words.to(tl.uint32, bitcast=True) >> FIELD // 2 * 8) & (0x000F000F << SHIFT)
    return nibbles * (0x1040 >> SHIFT)


@triton.jit
def _fp4_field(words, FIELD: tl.constexpr):
    pairs = _fp4_pairs(words, FIELD)
    halves = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16))
    return _as_mantissa(halves, 0x81C0 - 2**16, tl.bfloat16).to(tl.bfloat16, bitcast=True)


@triton.jit
def _fp4_values(words):
    """The weights of `[rows, words]` in bfloat16, before their scales and over 2^126."""
    ROWS: tl.constexpr = words.shape[0]
    even = tl.join(_fp4_field(words, 0), _fp4_field(words, 2))
    odd = tl.join(_fp4_field(words, 1), _fp4_field(words, 3))
    # As a dot's left operand, none of this moves a value out of its register.
    block = tl.join(even, odd).reshape(ROWS, words.shape[1] // 4, 8, 4).permute(0, 1, 3, 2)
    return block.reshape(ROWS, words.shape[1] * 8)


@triton.jit
def _fp4_block(words, scales, DTYPE: tl.constexpr):
    """The weights of `[rows, words]`, given the `[rows, groups]` of their scales."""
    GROUPS: tl.constexpr = scales.shape[1]
    block = _fp4_values(words)
    groups = block.reshape(block.shape[0], GROUPS, block.shape[1] // GROUPS)
    groups *= tl.cast(2.0**126, tl.bfloat16)
    return (groups * scales.to(tl.bfloat16)[:, :, None]).to(DTYPE).reshape(block.shape)


@triton.jit
def _fp4_sums(words, slices, FIRST: tl.constexpr, END: tl.constexpr):
    """Each vector of `[rows, vectors, 4]` words times some slices of the input, before its scale.

    Each slice is `[1, vectors, 8]` in float32. Half of 2^126 goes on it, and half on the sum.
    """
    sums = tl.zeros(words.shape, tl.float32)
    for index in tl.static_range(FIRST, END):
        pairs, columns = _fp4_pairs(words, index) & 0x81C081C0, slices[index] * 2.0**63
        inputs = tl.split(columns.reshape(columns.shape[0], columns.shape[1], 4, 2))
        sums = tl.fma((pairs << 16).to(tl.float32, bitcast=True), inputs[0], sums)
        sums = tl.fma((pairs & 0xFFFF0000).to(tl.float32, bitcast=True), inputs[1], sums)
    return tl.sum(sums, axis=2) * 2.0**63


@triton.jit
def _e8m0_values(octets):
    """2^(octet - 127), of which the least is a denormal."""
    return tl.maximum(octets.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
