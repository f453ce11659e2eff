"""Element types, named without importing torch."""

from enum import StrEnum

from kgen.kit.errors import unknown


class DType(StrEnum):
    """A type to compute in. Its value is the name in both `torch` and `triton.language`."""

    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"
    FLOAT32 = "float32"

    @property
    def short(self) -> str:
        return _OTHER_SPELLINGS[self][0]

    @property
    def itemsize(self) -> int:
        return 4 if self is DType.FLOAT32 else 2

    @classmethod
    def parse(cls, value: object) -> "DType":
        """Accept `bf16`, `BF16`, `half`, `torch.bfloat16` and torch's own dtype objects."""
        text = str(value).strip().lower().removeprefix("torch.").removeprefix("tl.")
        for dtype, others in _OTHER_SPELLINGS.items():
            if text == dtype or text in others:
                return dtype
        raise unknown("dtype", value, [*map(str, cls), *(dtype.short for dtype in cls)])


_OTHER_SPELLINGS = {
    DType.BFLOAT16: ("bf16",),
    DType.FLOAT16: ("fp16", "f16", "half"),
    DType.FLOAT32: ("fp32", "f32", "float", "single"),
}


class Storage(StrEnum):
    """Types that a tensor may hold but no kernel computes in: quantized weights, indices, masks."""

    FLOAT8_E4M3 = "float8_e4m3fn"
    FLOAT8_E5M2 = "float8_e5m2"
    PACKED_INT4 = "packed_int4"  # eight to an int32 along the last axis, the lowest first
    PACKED_INT8 = "packed_int8"  # four to an int32
    INT8 = "int8"
    UINT8 = "uint8"
    INT32 = "int32"
    INT64 = "int64"
    BOOL = "bool"

    @property
    def itemsize(self) -> int:
        """Of the tensor's own elements, which for a packed type are words."""
        return {"int32": 4, "int64": 8}.get(torch_name(self), 1)


ElementType = DType | Storage


def values_per_element(dtype: ElementType) -> int:
    return {"packed_int4": 8, "packed_int8": 4}.get(dtype, 1)


def torch_name(dtype: ElementType) -> str:
    return "int32" if values_per_element(dtype) > 1 else str(dtype)
