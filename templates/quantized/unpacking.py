"""Device functions that turn packed weights into numbers.

Integers lie in vectors of 16 bytes, whose halfword j holds the columns j, j + 8 and so on. So the
same bit field of a vector's eight halfwords holds eight neighbouring columns. Those are multiplied
by one slice of the input.
"""

import triton
import triton.language as tl


@triton.constexpr_function
def _unit(dtype):
    """This type's smallest denormal times its largest power of two.

    In float16 it is 1 instead, since a scale over any smaller unit could overflow.
    """
    return 1.0 if dtype.is_fp16() else 2.0 ** (1 - dtype.fp_mantissa_width)


@triton.jit
def _centered(bits, zeros, SHIFT: tl.constexpr, BITS: tl.constexpr, DTYPE: tl.constexpr):
    """Exactly `(integer - zeros) * _unit(DTYPE)`, of integers that are `SHIFT` bits up in `bits`.

    There they are the mantissa of a denormal, or in float16 of 1024, so this takes one FMA and no
    conversion.
    """
    BASE: tl.constexpr = 1024 >> SHIFT if DTYPE.is_fp16() else 0
    EXPONENT: tl.constexpr = 0 if DTYPE.is_fp16() else DTYPE.exponent_bias
    factor = tl.cast(2.0 ** (EXPONENT - SHIFT), DTYPE)
    if zeros is None:
        offset = tl.cast(-(2 ** (BITS - 1)) * _unit(DTYPE) - BASE, DTYPE)
    else:
        offset = zeros.to(DTYPE) * -_unit(DTYPE) - BASE
        for _ in tl.static_range(2, len(bits.shape)):
            offset = tl.expand_dims(offset, -1)
    return tl.fma(bits.to(DTYPE, bitcast=True), factor, offset)


@triton.jit
def _as_mantissa(halves, MASK: tl.constexpr, DTYPE: tl.constexpr):
    """These bits of each, as `_centered` takes them. The compiler would need two instructions."""
    EXPONENT: tl.constexpr = 0x6400 if DTYPE.is_fp16() else 0
    if tl.target_info.cuda_capability_geq(8):
        AND_OR: tl.constexpr = "lop3.b32 $0, $1, $2, $3, 0xEA;"
        operands = [halves, tl.cast(MASK, tl.int16), tl.cast(EXPONENT, tl.int16)]
        return tl.inline_asm_elementwise(AND_OR, "=r,r,r,r", operands, DTYPE.value, True, 2)
    else:
        return halves & MASK | EXPONENT


@triton.jit
def _field(words, zeros, FIELD: tl.constexpr, BITS: tl.constexpr, DTYPE: tl.constexpr):
    """One bit field of both halves of each word, along a new axis. They share a register."""
    SHIFT: tl.constexpr = FIELD * BITS % 8
    pairs = words >> (FIELD * BITS - SHIFT)
    halves = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16))
    return _centered(_as_mantissa(halves, (2**BITS - 1) << SHIFT, DTYPE), zeros, SHIFT, BITS, DTYPE)


@triton.jit
def _integer_values(words, zeros, BITS: tl.constexpr, DTYPE: tl.constexpr):
    """The weights of `[rows, groups, words]`, before their scales and times `_unit(DTYPE)`."""
    ROWS: tl.constexpr = words.shape[0]
    VECTORS: tl.constexpr = words.shape[1] * words.shape[2] // 4
    block = _field(words, zeros, 0, BITS, DTYPE)
    if BITS == 4:
        block = tl.join(block, _field(words, zeros, 2, BITS, DTYPE))
        odd = tl.join(_field(words, zeros, 1, BITS, DTYPE), _field(words, zeros, 3, BITS, DTYPE))
    else:
        odd = _field(words, zeros, 1, BITS, DTYPE)
    # As a dot's left operand, none of this moves a value out of its register.
    block = tl.join(block, odd).reshape(ROWS, VECTORS, 8, 16 // BITS).permute(0, 1, 3, 2)
    return block.reshape(ROWS, VECTORS * 128 // BITS)


@triton.jit
def _integer_block(words, scales, zeros, BITS: tl.constexpr, DTYPE: tl.constexpr):
    """The weights of `[rows, words]`, given the `[rows, groups]` of scales that they span."""
    ROWS: tl.constexpr = words.shape[0]
    GROUPS: tl.constexpr = scales.shape[1]
    words = words.reshape(ROWS, GROUPS, words.shape[1] // GROUPS)
    block = _integer_values(words, zeros, BITS, DTYPE)
    groups = block.reshape(ROWS, GROUPS, block.shape[1] // GROUPS)
    return (groups * (scales.to(DTYPE) * (1 / _unit(DTYPE)))[:, :, None]).reshape(block.shape)


@triton.jit
def _flat(values, ROWS: tl.constexpr, VECTORS: tl.constexpr):
    """Of `[rows, vectors]`, to load them with a thread for each vector.

    Tritons differ in which of two strided axes they lay threads along, but agree on a single one.
    """
    return tl.broadcast_to(values, (ROWS, VECTORS)).reshape(ROWS * VECTORS)


@triton.jit
def _column(words, zeros, SHIFT: tl.constexpr, BITS: tl.constexpr):
    return _centered(words & (2**BITS - 1) << SHIFT, zeros, SHIFT, BITS, tl.float32)


@triton.jit
def _integer_sums(words, zeros, slices, BITS: tl.constexpr):
    """Each vector of `[rows, vectors, 4]` words times one row of the input, before its scale.

    The input comes as a tuple of its slices, each `[1, vectors, 8]` in float32.
    """
    sums = tl.zeros(words.shape, tl.float32)
    for index in tl.static_range(16 // BITS):
        columns = slices[index]
        inputs = tl.split(columns.reshape(columns.shape[0], columns.shape[1], 4, 2))
        sums = tl.fma(_column(words, zeros, index * BITS, BITS), inputs[0], sums)
        sums = tl.fma(_column(words >> 12, zeros, index * BITS + 4, BITS), inputs[1], sums)
    return tl.sum(sums, axis=2) * (1 / _unit(tl.float32))


@triton.jit
def _fp8_values(octets):
    """Bytes of e4m3 as float16, which holds them all."""
    if tl.target_info.cuda_capability_geq(8, 9):
        return octets.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        bits = octets.to(tl.uint16)
        values = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.float16, bitcast=True) * 256
        return tl.where(bits & 0x7F == 0x7F, float("nan"), values)


@triton.jit
def _fp8_block(octets, scales, DTYPE: tl.constexpr):
    """The weights of `[rows, columns]` bytes, given the `[rows, groups]` of their scales."""
    ROWS: tl.constexpr = octets.shape[0]
    GROUPS: tl.constexpr = scales.shape[1]
    block = _fp8_values(octets).reshape(ROWS, GROUPS, octets.shape[1] // GROUPS)
    return (block * scales.to(tl.float32)[:, :, None]).to(DTYPE).reshape(octets.shape)


@triton.jit
def _fp8_sums(octets, slices):
    """Each vector of `[rows, vectors, 16]` bytes times one row of the input, before its scale.

    The input comes as a tuple of its slices, each `[1, vectors, 8]` in float32.
    """
    values = _fp8_values(octets).to(tl.float32).reshape(octets.shape[0], octets.shape[1], 2, 8)
    low, high = tl.split(values.permute(0, 1, 3, 2))
    return tl.sum(low * slices[0] + high * slices[1], axis=2)


@triton.jit
def _finish_dots():
    """Call it in each step of a loop whose dots take their left operand from registers.

    On Hopper, Triton 3.6 otherwise lets the next step overwrite those while a dot still reads them.
    """
    if tl.target_info.cuda_capability_geq(9) and not tl.target_info.cuda_capability_geq(10):
        tl.inline_asm_elementwise("wgmma.wait_group.sync.aligned 0;", "=r", [], tl.int32, False, 1)
