"""What the families that read packed weights share: their storage, and their scales."""

from typing import Any

from kgen.kit import fields
from kgen.kit.dtypes import DType, ElementType, Storage
from kgen.kit.errors import KgenError
from kgen.patcher.quantized.scheme import FP4_GROUPS, GROUP_SIZES, Scheme

STORAGE = {"int4": Storage.PACKED_INT4, "int8": Storage.PACKED_INT8, "fp8": Storage.FLOAT8_E4M3}
STORAGE |= dict.fromkeys(FP4_GROUPS, Storage.PACKED_INT4)
LIBRARIES = ("quantized/unpacking.py", "quantized/fp4.py")
_USUAL_GROUP = 128


def group_size_field(what: str) -> Any:
    text = f"{what} that share a scale: a power of two from 32, or 0 for all. FP4 has its own."
    return fields.integer(text, 0, 1024, _USUAL_GROUP)


def settle_group_size(parameters: Any, name: str) -> None:
    """An FP4 format fixes it, so there it need not be given."""
    size, fixed = getattr(parameters, name), FP4_GROUPS.get(parameters.weights)
    if fixed and size not in (fixed, _USUAL_GROUP):
        raise KgenError(f"{name}: weights = {parameters.weights} needs {fixed}, got {size}")
    if not fixed and size not in GROUP_SIZES:
        raise KgenError(f"{name}: needs 0 or a power of two from 32, got {size}")
    object.__setattr__(parameters, name, fixed or size)


def scale_dtypes(scheme: Scheme, dtype: DType) -> tuple[ElementType, ...]:
    """Those of integers stay as a checkpoint has them."""
    if scheme.is_integer:
        return (dtype, *(other for other in DType if other != dtype))
    return (Storage.UINT8,) if scheme.is_fp4 else (DType.FLOAT32,)


def variables(scheme: Scheme | None) -> dict[str, Any]:
    """Of the templates in `quantized/`."""
    if scheme is None:
        return {"is_integer": False, "is_fp4": False, "in_words": False, "factors": []}
    return {
        "is_integer": scheme.is_integer,
        "is_fp4": scheme.is_fp4,
        "in_words": scheme.in_words,
        "bits": scheme.bits,
        "takes_turns": not scheme.is_integer,  # those unpack so quickly that turns only cost
        "factors": ["scales", *["zeros"] * scheme.zero_points],
        "zeros": "zeros" if scheme.zero_points else "None",
        "scale_values": "_e8m0_values" if scheme.weights == "mxfp4" else "_fp8_values",
    }
