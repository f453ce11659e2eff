"""The one layout that packed weights have in memory, whichever checkpoint they came from.

A weight is `[N, K]`, with any leading dimensions. FP8 stays as it is. Unsigned integers are packed
along K into int32 words, in vectors of 16 bytes: halfword j of one holds its columns j, j + 8, and
for int4 also j + 16 and j + 24, the lowest bits first. One AND then takes out two neighbouring
columns, in the very thread whose share of a tensor core's operand they are. FP4 is packed as int4
is, and its scales are bytes: e8m0 in MXFP4, and e4m3 in NVFP4.
"""

import torch

from .scheme import Scheme

_FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def pack(values: torch.Tensor, bits: int) -> torch.Tensor:
    """Unsigned integers `[..., K]` as int32 words `[..., K * bits / 32]`."""
    nibbles = values.to(torch.uint8).unflatten(-1, (-1, 2, 8 // bits, 8))
    octets = nibbles[..., 0, :] | nibbles[..., 1, :] << 4 if bits == 4 else nibbles[..., 0, :]
    return torch.transpose(octets, -1, -2).contiguous().flatten(-3).view(torch.int32)


def unpack(words: torch.Tensor, bits: int) -> torch.Tensor:
    """What `pack` was given, as uint8."""
    octets = words.contiguous().view(torch.uint8).unflatten(-1, (-1, 8, 2)).mT
    if bits == 4:
        return torch.stack((octets & 15, octets >> 4), dim=-2).flatten(-4)
    return torch.flatten(octets, -3)


def fp4_scales(scheme: Scheme, octets: torch.Tensor) -> torch.Tensor:
    """In float32."""
    kind = torch.float8_e4m3fn if scheme.has_row_scales else torch.float8_e8m0fnu
    return octets.view(kind).float()


def dequantize(
    scheme: Scheme,
    packed: torch.Tensor,
    scales: torch.Tensor,
    zeros: torch.Tensor | None = None,
    order: torch.Tensor | None = None,
    row_scales: torch.Tensor | None = None,
    row_divisors: torch.Tensor | None = None,
    *,
    dtype: torch.dtype = torch.float32,
) -> torch.Tensor:
    """`(packed - zeros) * scales`, with stored column j put back in column `order[j]`.

    It is exact in float64, and in float32 for 16-bit scales. `row_divisors` take the place of
    `row_scales`, their rounded reciprocals, where a checkpoint's makers divide.
    """
    exact = torch.promote_types(dtype, torch.float32)
    weight = unpack(packed, scheme.bits) if scheme.in_words else packed
    if scheme.is_fp4:
        values = torch.tensor(_FP4_MAGNITUDES, dtype=exact, device=weight.device)
        weight, scales = torch.cat([values, -values])[weight.int()], fp4_scales(scheme, scales)
        if row_divisors is not None:
            scales = scales / row_divisors.to(exact)
        elif row_scales is not None:
            scales = scales * row_scales.to(exact)
    weight, (n, k) = weight.to(exact), weight.shape[-2:]

    def spread(groups: torch.Tensor) -> torch.Tensor:
        rows = groups.to(exact).repeat_interleave(scheme.scale_rows, -2)[..., :n, :]
        return rows.repeat_interleave(scheme.group_size or 1, -1)[..., :k]

    if scheme.is_integer:
        weight = weight - (2 ** (scheme.bits - 1) if zeros is None else spread(zeros))
    weight = (weight * spread(scales)).to(dtype)
    return weight if order is None else torch.zeros_like(weight).index_add_(-1, order, weight)
