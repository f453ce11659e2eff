"""A module's weights as one buffer, with its norm folded in: the arguments and the variables."""

from collections.abc import Collection, Mapping
from typing import Any, Protocol

from kgen.kit import fields
from kgen.kit.dtypes import DType, ElementType, Storage
from kgen.kit.family import next_power_of_two
from kgen.kit.signature import Group, Signature, Tensor

PACK_ROWS = 8  # in a program of the kernel that packs the weights


class Parameters(Protocol):
    @property
    def dim(self) -> int: ...
    @property
    def dtype(self) -> DType: ...
    @property
    def compute_dtype(self) -> DType: ...
    @property
    def bias(self) -> bool: ...
    @property
    def split_products(self) -> bool: ...
    @property
    def backward(self) -> bool: ...
    @property
    def weight_shapes(self) -> Mapping[str, tuple[int, ...]]: ...


def split_products_field() -> Any:
    help = "The tensor cores take each float32 operand as three bfloat16 parts, which lose nothing."
    return fields.flag(help, default=True, quiet=True)


def uses_tensor_cores(p: Parameters) -> bool:
    return p.compute_dtype != DType.FLOAT32 or p.split_products


def weight_shapes(
    dim: int, layers: Mapping[str, tuple[int, int]], biased: Collection[str]
) -> dict[str, tuple[int, ...]]:
    """Of a norm and the linear layers after it."""
    shapes: dict[str, tuple[int, ...]] = {"norm.weight": (dim,), "norm.bias": (dim,)}
    for layer, shape in layers.items():
        shapes[f"{layer}.weight"] = shape
        if layer in biased:
            shapes[f"{layer}.bias"] = shape[:1]
    return shapes


def weight_dtypes(p: Parameters) -> tuple[DType, ...]:
    return tuple(dict.fromkeys((p.dtype, DType.FLOAT32)))


def mask(p: Parameters, axes: str) -> Tensor:
    usual: tuple[ElementType, ...] = (DType.FLOAT32, Storage.BOOL, Storage.INT64)
    return Tensor(axes, (*usual, *weight_dtypes(p)[:-1]), others="real", optional=True)


def pack_signature(p: Parameters, packed_size: int) -> Signature:
    return Signature(
        name="pack",
        doc="Convert the weights once, where `run` would convert a dict on every call.",
        arguments={"weights": Group("WEIGHT_SHAPES", p.weight_shapes, weight_dtypes(p))},
        results={"buffer": Tensor("PACKED_SIZE", p.compute_dtype)},
        sizes={"PACKED_SIZE": packed_size},
        launcher="_fill_buffer",
        wrapper="Packed",
    )


def offset(width: int) -> float:
    """What is added to normalized rows, so that folded weights can carry a bias.

    A large one adds rounding error to the rows, and a small one to the weights. The two balance
    near width ** -0.25.
    """
    return 0.25 if width >= 64 else 0.5


def operand_width(dim: int) -> int:
    """Of rows that a program holds whole."""
    return max(next_power_of_two(dim), 32)


def vector_size(p: Parameters) -> int:
    """What a float32 bias of y takes of the buffer."""
    return operand_width(p.dim) * DType.FLOAT32.itemsize // p.compute_dtype.itemsize


def pointers(p: Parameters, layer: str) -> str:
    """A layer's arguments to `_fold`."""
    bias = f", {layer}_bias_ptr" if f"{layer}.bias" in p.weight_shapes else ", None"
    return f"{layer}_weight_ptr" + bias * p.bias


def variables(p: Parameters) -> dict[str, Any]:
    """Those of `templates/pairs/`, for a family whose only norm is over whole rows of x."""
    ragged = operand_width(p.dim) != p.dim
    return {
        "exact": p.compute_dtype == DType.FLOAT32,
        "precision": ", input_precision=PRECISION" * (p.compute_dtype == DType.FLOAT32),
        "neighbours": False,
        "weight_dtypes": " or ".join(weight_dtypes(p)),
        "weight_pointers": [f"{key.replace('.', '_')}_ptr" for key in p.weight_shapes],
        "linear": "weight_ptr" + ", bias_ptr" * p.bias,
        "vectors": p.bias,
        "offset": offset(p.dim),
        "padded_dim": operand_width(p.dim),
        "ragged_norms": ragged,
        "in_operand": "inside" + " & (column < DIM)" * ragged,
    }
