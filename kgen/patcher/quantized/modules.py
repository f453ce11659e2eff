"""Modules whose weights stay packed. Their own forwards are plain torch, which a patch replaces."""

import hashlib
from collections.abc import Callable
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import nn

from . import layout
from .scheme import Scheme

_OF_THE_FORM = ("device", "dtype", "is_meta", "ndim", "requires_grad", "shape", "size")


class PackedWeight(nn.Module):
    """One weight in the layout of `layout.py`, or a stack of them along leading dimensions."""

    packed: torch.Tensor
    scales: torch.Tensor
    zeros: torch.Tensor | None
    order: torch.Tensor | None
    row_scales: torch.Tensor | None
    row_divisors: torch.Tensor | None  # kernels do not read these

    def __init__(
        self,
        scheme: Scheme,
        packed: torch.Tensor,
        scales: torch.Tensor,
        zeros: torch.Tensor | None,
        order: torch.Tensor | None,
        row_scales: torch.Tensor | None,
        dtype: torch.dtype,
        row_divisors: torch.Tensor | None = None,
    ) -> None:
        """`dtype` is that of the activations, and of `zeros`."""
        super().__init__()
        self.scheme, self.dtype = scheme, dtype
        self.out_features = packed.shape[-2]
        self.in_features = packed.shape[-1] * packed.itemsize * 8 // scheme.bits
        for name, tensor in {"packed": packed, "scales": scales, "zeros": zeros}.items():
            self.register_buffer(name, tensor)
        self.register_buffer("order", order)
        self.register_buffer("row_scales", row_scales)
        self.register_buffer("row_divisors", row_divisors)
        self._name_the_order()

    def dequantized(self, dtype: torch.dtype | None = None, index: Any = ...) -> torch.Tensor:
        """A new tensor, as `nn.Linear.weight` would be. `index` picks from a stack."""
        optional = (self.zeros, self.row_scales, self.row_divisors)
        zeros, rows, divisors = (t if t is None else t[index] for t in optional)
        tensors = (self.packed[index], self.scales[index], zeros, self.order, rows, divisors)
        return layout.dequantize(self.scheme, *tensors, dtype=dtype or self.dtype)

    def extra_repr(self) -> str:
        settings = {"in_features": self.in_features, "out_features": self.out_features}
        return ", ".join(f"{n}={v}" for n, v in (settings | self.scheme.parameters).items())

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """`model.to(dtype)` must neither widen FP8 nor round the scales, so they pass as bytes."""
        names = ("packed", "scales", "row_scales", "row_divisors")
        kept = {name: t.dtype for name in names if (t := getattr(self, name)) is not None}
        self.dtype = fn(self.scales.new_empty(0, dtype=self.dtype)).dtype
        for name in kept:
            setattr(self, name, getattr(self, name).view(torch.uint8))
        try:
            super()._apply(fn, recurse)
        finally:
            for name, dtype in kept.items():
                setattr(self, name, getattr(self, name).view(dtype))
        return self

    def _load_from_state_dict(self, *arguments: Any, **keywords: Any) -> None:
        super()._load_from_state_dict(*arguments, **keywords)
        self._name_the_order()

    def _name_the_order(self) -> None:
        """So that a call can tell which weights share one, without waiting for the GPU."""
        order = (
            b"" if self.order is None or self.order.is_meta else self.order.cpu().numpy().tobytes()
        )
        self.order_digest = hashlib.sha256(order).hexdigest()


class _Linear(nn.Linear):
    """It makes no weight."""

    __init__ = nn.Module.__init__


class _NoWeight(torch.Tensor):
    """It has a shape, a dtype and a device. A copy with values would lose what is written to it."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(getattr(func, "__self__", func), "__name__", "")
        if name not in _OF_THE_FORM or func.__name__ == "__set__":
            raise RuntimeError(
                "this layer's weight stays packed, so nothing can merge into it or read it as a "
                "tensor; `dequantized()` gives a copy"
            )
        return super().__torch_function__(func, types, args, kwargs)


class PackedLinear(PackedWeight, _Linear):
    """peft and others know it as an `nn.Linear`."""

    bias: nn.Parameter | None  # type: ignore[assignment]
    _is_hf_initialized = True  # so `init_weights` passes it by

    def __init__(self, *weight: Any, bias: nn.Parameter | None = None) -> None:
        super().__init__(*weight)
        self.register_parameter("bias", bias)

    @property
    def weight(self) -> torch.Tensor:  # type: ignore[override]
        form = self.scales.new_empty((), dtype=self.dtype)
        return form.expand(self.out_features, self.in_features).as_subclass(_NoWeight)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return F.linear(input, self.dequantized(), self.bias)
