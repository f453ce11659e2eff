"""Seeded tensors for cases: their values, their layouts, and the guards around them."""

import functools
import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kgen.kit.dtypes import ElementType, torch_name

Shape = tuple[int, ...]


def torch_dtype(dtype: ElementType | torch.dtype) -> torch.dtype:
    return dtype if isinstance(dtype, torch.dtype) else getattr(torch, torch_name(dtype))


def widen(tensor: torch.Tensor) -> torch.Tensor:
    """To float32, but float64 stays, so that one reference also gives the truth."""
    return tensor if tensor.dtype == torch.float64 else tensor.float()


class _Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: torch.Tensor, forward: Any, backward: Any) -> torch.Tensor:
        ctx.dtype = backward
        return value.to(forward, copy=True).to(value.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return gradient.to(ctx.dtype).to(gradient.dtype), None, None


def rounded(
    value: torch.Tensor, to: torch.dtype | None = None, gradient_to: torch.dtype | None = None
) -> torch.Tensor:
    """For a reference: it keeps its dtype. Plain casts would round its gradient just as much."""
    result: torch.Tensor = _Rounded.apply(value, to or value.dtype, gradient_to or value.dtype)
    return result


# Values: a function that fills an empty float32 tensor from a generator, or gives one of its shape.
Values = Callable[[torch.Tensor, torch.Generator], torch.Tensor]


@functools.cache
def normal(mean: float = 0.0, scale: float = 1.0) -> Values:
    return lambda empty, generator: empty.normal_(mean, scale, generator=generator)


@functools.cache
def cauchy(scale: float = 1.0) -> Values:
    """Heavy tails, cut where the sum of two would leave float16's range."""
    return lambda empty, generator: empty.cauchy_(0, scale, generator=generator).clamp_(-3e4, 3e4)


@functools.cache
def constant(value: float) -> Values:
    return lambda empty, generator: empty.fill_(value)


@functools.cache
def integers(low: int, end: int) -> Values:
    return lambda empty, generator: empty.long().random_(
        low, max(end, low + 1), generator=generator
    )


@functools.cache
def listed(*numbers: int) -> Values:
    """The first of these, in order."""
    return lambda empty, _: (
        torch.tensor(numbers[: empty.numel()]).view(empty.shape).to(empty.device)
    )


def shuffled(empty: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    return torch.randperm(empty.numel(), generator=generator, device=empty.device).view(empty.shape)


def random_words(empty: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """For a packed type: every bit of an int32."""
    return integers(-(2**31), 2**31)(empty, generator)


def random_bits(empty: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    return empty.bernoulli_(0.5, generator=generator)


def with_non_finite(empty: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Normal, with a NaN in the second row and an infinity in the last but one."""
    rows = empty.normal_(generator=generator).view(-1, empty.shape[-1])
    rows[1, -1], rows[-2, 0] = math.nan, math.inf
    return empty


# Layouts: a function from a shape to its strides and the offset of its first element.
Layout = Callable[[Shape], tuple[Shape, int]]


def contiguous(shape: Shape) -> tuple[Shape, int]:
    return tuple(max(math.prod(shape[axis + 1 :]), 1) for axis in range(len(shape))), 0


def misaligned(shape: Shape) -> tuple[Shape, int]:
    return contiguous(shape)[0], 1


def transposed(shape: Shape) -> tuple[Shape, int]:
    return contiguous(shape[::-1])[0][::-1], 0


def every_other(shape: Shape) -> tuple[Shape, int]:
    return tuple(2 * stride for stride in contiguous(shape)[0]), 0


def padded_rows(shape: Shape) -> tuple[Shape, int]:
    return contiguous((*shape[:-1], shape[-1] + 16))[0], 0


def sliced_groups(shape: Shape) -> tuple[Shape, int]:
    """A third of the last axis but one, like the query heads of a fused QKV tensor."""
    return contiguous((*shape[:-2], 3 * shape[-2], shape[-1]))[0], 0


def broadcast_rows(shape: Shape) -> tuple[Shape, int]:
    return (0, *contiguous(shape[1:])[0]), 0


class Guarded:
    """A tensor inside a larger buffer of poison: bytes that read as NaN, or as -1."""

    _POISON = 0xFF
    _MARGIN = 512  # bytes; a multiple of every alignment that a kernel may rely on

    def __init__(
        self,
        shape: Shape,
        dtype: torch.dtype,
        device: torch.device,
        strides: Shape,
        offset: int,
        poison: bool = True,
    ) -> None:
        span = 1 + sum(max(size - 1, 0) * step for size, step in zip(shape, strides, strict=True))
        size = (offset + span) * dtype.itemsize + 2 * self._MARGIN
        if poison:
            self._buffer = torch.full((size,), self._POISON, dtype=torch.uint8, device=device)
        else:
            self._buffer = torch.empty(size, dtype=torch.uint8, device=device)
        start = self._MARGIN // dtype.itemsize + offset
        self.tensor = self._buffer.view(dtype).as_strided(shape, strides, start).detach()

    def guards_intact(self) -> bool:
        tensor, remainder = self.tensor, self._buffer.clone()
        size = tensor.itemsize
        byte_strides = (*(stride * size for stride in tensor.stride()), 1)
        owned = remainder.as_strided(
            (*tensor.shape, size), byte_strides, tensor.storage_offset() * size
        )
        distinct(owned).fill_(self._POISON)
        return bool((remainder == self._POISON).all())


def distinct(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor without the repeats of its broadcast axes, so that it can be written."""
    return tensor[tuple(slice(1 if step == 0 else None) for step in tensor.stride())]


@dataclass
class Made:
    guarded: Guarded
    dtype: torch.dtype  # as the case asked, even where the tensor is float64
    values: Values | None  # None for an output
    layout: Layout
    written: bool

    @property
    def request(self) -> tuple[object, ...]:
        return tuple(self.guarded.tensor.shape), self.dtype, self.values, self.layout


class Tensors:
    """Makes a case's tensors. The same seed, name and shape give the same values.

    Asked for a name again, it returns the same tensor, so two calls can share their inputs.
    """

    def __init__(
        self, device: torch.device | str, seed: int = 0, exact: bool = False, fill: bool = True
    ) -> None:
        """`exact` gives float64 tensors with those values. Without `fill` they hold no values."""
        self.device, self.seed = torch.device(device), seed
        self._exact, self.hold_values = exact, fill
        self.made: dict[str, Made] = {}

    def input(
        self,
        name: str,
        shape: Sequence[int],
        dtype: ElementType | torch.dtype,
        values: Values | None = None,
        layout: Layout = contiguous,
        written: bool = False,
    ) -> torch.Tensor:
        """Standard normal unless `values` says otherwise. `written` allows in-place changes."""
        return self._make(
            name, tuple(shape), torch_dtype(dtype), values or normal(), layout, written
        )

    def output(
        self,
        name: str,
        shape: Sequence[int],
        dtype: ElementType | torch.dtype,
        layout: Layout = contiguous,
    ) -> torch.Tensor:
        return self._make(name, tuple(shape), torch_dtype(dtype), None, layout, written=True)

    def refill(self, seed: int) -> None:
        """Put new values in every input, where it lies."""
        self.seed = seed
        for name, made in self.made.items():
            self._write(name, made)

    def original(self, name: str) -> torch.Tensor:
        """The values that an input was given, without repeats."""
        made = self.made[name]
        assert made.values is not None
        shape = tuple(distinct(made.guarded.tensor).shape)
        seed = zlib.crc32(f"{self.seed} {name}".encode())
        return _draw(shape, made.dtype, self.device, made.values, seed)

    def _make(
        self,
        name: str,
        shape: Shape,
        dtype: torch.dtype,
        values: Values | None,
        layout: Layout,
        written: bool,
    ) -> torch.Tensor:
        if name in self.made and self.made[name].request == (shape, dtype, values, layout):
            return self.made[name].guarded.tensor
        stored = torch.float64 if self._exact and dtype.is_floating_point else dtype
        poison = self.hold_values or math.prod(shape) < 2**22  # else no page of it is ever touched
        guarded = Guarded(shape, stored, self.device, *layout(shape), poison)
        self.made[name] = Made(guarded, dtype, values, layout, written)
        self._write(name, self.made[name])
        return guarded.tensor

    def _write(self, name: str, made: Made) -> None:
        if self.hold_values and made.values is not None:
            distinct(made.guarded.tensor).copy_(self.original(name))


# A weight is the same in most of a family's cases, and a large one is slow to draw on a CPU.
@functools.lru_cache(maxsize=6)
def _draw(
    shape: Shape, dtype: torch.dtype, device: torch.device, values: Values, seed: int
) -> torch.Tensor:
    generator = torch.Generator(device).manual_seed(seed)
    return values(torch.zeros(shape, device=device), generator).to(dtype)
