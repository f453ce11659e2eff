"""A layer's experts, which checkpoints hold one by one and the model in two stacks."""

from collections.abc import Callable
from typing import Any

import torch

from ...quantized import layout
from ...quantized.experts import OrderedGateUp, PackedExperts
from ...quantized.modules import PackedWeight
from ...quantized.scheme import Scheme, stacked_schemes
from .errors import CheckpointError
from .files import Stored
from .formats import Repacked, StoredWeight

_PROJECTIONS = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))  # of one expert


class StoredExperts:
    """Their tensors are claimed and checked at once, and read later."""

    def __init__(
        self,
        path: str,
        module: Any,
        claim: Callable[[str, int, int], Stored | StoredWeight],
        is_stored: Callable[[str], bool],
    ) -> None:
        """`claim` takes a projection's path, rows and columns, and `is_stored` a weight's name."""
        if not module.is_concatenated:
            raise CheckpointError(f"{path} needs its experts stored in stacks")
        self._count, hidden, inner = module.down_proj.shape
        self._shapes = (*[(inner, hidden)] * (1 + module.has_gate), (hidden, inner))
        self.size = len(self._shapes) * self._count * hidden * inner
        names = _PROJECTIONS[is_stored(f"{path}.0.w1.weight")][not module.has_gate :]
        shapes = {
            f"{path}.{expert}.{name}": shape
            for expert in range(self._count)
            for name, shape in zip(names, self._shapes, strict=True)
        }
        self._weights: list[Any] = [claim(name, *shape) for name, shape in shapes.items()]

        schemes = [w.form.scheme if isinstance(w, StoredWeight) else None for w in self._weights]
        try:
            self._schemes = stacked_schemes(dict(zip(shapes, schemes, strict=True)), len(names))
        except ValueError as error:
            raise CheckpointError(str(error)) from None
        if self._schemes and inner % (block := self._schemes[0].scale_rows):
            raise CheckpointError(f"{path} has {inner} rows, in blocks of {block}")

    def read(self, module: Any, device: torch.device, dtype: torch.dtype) -> PackedExperts:
        """Only of quantized ones, since transformers loads the others."""
        assert self._schemes is not None
        (upper, lower), count = self._schemes, len(self._shapes)
        gate_ups, downs = _Stack(self._count, count - 1), _Stack(self._count, 1)
        schemes = [*[upper] * (count - 1), lower]
        for first in range(0, len(self._weights), count):
            stored = zip(self._weights[first : first + count], schemes, self._shapes, strict=True)
            *inputs, down = (
                _converted(weight.read(device, dtype), weight.form.scheme, scheme, shape, dtype)
                for weight, scheme, shape in stored
            )
            for each in inputs:  # so that the activations come out in down's order
                gate_ups.append(each if down.order is None else _with_rows(each, down.order))
            downs.append(down._replace(order=None))
        gate_up = _gate_up(upper, gate_ups.stacked(), dtype)
        return PackedExperts(module, gate_up, downs.stacked().module(PackedWeight, lower, dtype))


class _Stack:
    """The tensors of many weights. It is filled in place, to save memory."""

    def __init__(self, experts: int, weights_each: int) -> None:
        self._experts, self._capacity, self._length = experts, experts * weights_each, 0
        self._tensors: list[Any] = []

    def append(self, parts: Repacked) -> None:
        if not self._tensors:
            self._tensors = [
                p if p is None else p.new_empty(self._capacity, *p.shape) for p in parts
            ]
        for index, part in enumerate(parts):
            if part is not None:
                if part.dtype != self._tensors[index].dtype:  # scales, of which none may be rounded
                    self._tensors[index] = self._tensors[index].float()
                self._tensors[index][self._length] = part
        self._length += 1

    def stacked(self) -> Repacked:
        """Each as `[experts, rows, columns]`."""
        views = (t if t is None else t.view(self._experts, -1, t.shape[-1]) for t in self._tensors)
        return Repacked._make(views)


def _gate_up(scheme: Scheme, stack: Repacked, dtype: torch.dtype) -> PackedWeight:
    """A gate and its up see the same inputs, so usually share an order, and then a product."""
    if (order := stack.order) is None:
        return stack.module(PackedWeight, scheme, dtype)
    if torch.equal(order[:, 0], order[:, -1]):
        stack = stack._replace(order=order[:, :1].clone(memory_format=torch.contiguous_format))
    return stack.module(OrderedGateUp, scheme, dtype)


def _converted(
    weight: Repacked, own: Scheme, wanted: Scheme, shape: tuple[int, int], dtype: torch.dtype
) -> Repacked:
    """The very same values, with more bits, smaller groups, zero points or an order."""
    if own == wanted:
        return weight
    (packed, scales, zeros, order, *_), (n, k), device = weight, shape, weight.packed.device
    if wanted.zero_points and zeros is None:
        zeros = torch.full_like(scales, 2 ** (own.bits - 1), dtype=dtype)
    if own.bits < wanted.bits:
        shift = 2 ** (wanted.bits - 1) - 2 ** (own.bits - 1)  # from one middle to the other
        packed = layout.pack(layout.unpack(packed, own.bits) + shift, wanted.bits)
        zeros = None if zeros is None else zeros + shift
    if wanted.act_order and order is None:
        order = torch.arange(k, dtype=torch.int32, device=device)
    rows = torch.arange(0, n, wanted.scale_rows, device=device)[:, None] // own.scale_rows
    groups = torch.arange(0, k, wanted.group_size or k, device=device) // (own.group_size or k)
    zeros = None if zeros is None else zeros[rows, groups]
    return Repacked(packed, scales[rows, groups], zeros, order)


def _with_rows(weight: Repacked, rows: torch.Tensor) -> Repacked:
    zeros = None if weight.zeros is None else weight.zeros[rows]
    return Repacked(weight.packed[rows], weight.scales[rows], zeros, weight.order)
