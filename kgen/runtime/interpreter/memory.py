"""Loads and stores whole blocks with numpy. Triton's own go an element at a time."""

import functools
from types import SimpleNamespace
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from kgen.runtime.interpreter.wrapping import Handle, Patch, wraps

Array = np.ndarray[Any, Any]


@functools.cache
def install() -> None:
    interpreter.TensorDescHandle.materialize_pointers = _block_of

    @wraps(interpreter._interpreter, "load")
    def load(original: Patch, addresses: Array, mask: Array, other: Array, dtype: Any) -> Any:
        mask = np.asarray(mask)  # a block pointer's is a memoryview
        places = _places(addresses, mask, dtype.itemsize)
        if places is None or (other.shape, other.dtype) != (addresses.shape, dtype):
            return original(addresses, mask, other, dtype)
        loaded = _memory(dtype).take(places)
        if places.size == addresses.size:
            return loaded.reshape(addresses.shape)
        block = other.copy()
        block[mask] = loaded
        return block

    @wraps(interpreter._interpreter, "store")
    def store(original: Patch, addresses: Array, values: Array, mask: Array) -> None:
        mask = np.asarray(mask)
        places = _places(addresses, mask, values.itemsize)
        if places is None or values.shape != addresses.shape:
            original(addresses, values, mask)
        else:
            is_whole = places.size == addresses.size
            _memory(values.dtype)[places] = values.ravel() if is_whole else values[mask]


def _block_of(descriptor: Any, offsets: list[Any]) -> tuple[Any, Any]:
    """A block's addresses and its mask. Only the last axis makes arrays of the block's size."""
    itemsize = descriptor.base.dtype.element_ty.primitive_bitwidth // 8
    if offsets[-1].data.item() * itemsize % 16:
        raise ValueError("a descriptor's block must start on a multiple of 16 bytes")
    addresses, mask = np.int64(descriptor.base.data.item()), np.True_
    axes = zip(offsets, descriptor.block_shape, descriptor.shape, descriptor.strides, strict=True)
    for offset, length, end, stride in axes:
        index = offset.data.item() + np.arange(int(length))
        addresses = np.add.outer(addresses, index * (itemsize * stride.data.item()))
        mask = np.logical_and.outer(mask, (index >= 0) & (index < end.data.item()))
    return Handle(addresses.view(np.uint64), descriptor.base.dtype.scalar), Handle(mask, tl.int1)


def _places(addresses: Array, mask: Array, itemsize: int) -> Array | None:
    """In `_memory`, of the unmasked addresses. None if they do not all start an element of it."""
    if not addresses.ndim or mask.dtype != bool or mask.shape != addresses.shape:
        return None
    wanted = addresses.ravel() if mask.all() else addresses[mask]
    if int(np.bitwise_or.reduce(wanted)) % itemsize:
        return None
    places: Array = wanted.view(np.int64) >> itemsize.bit_length() - 1
    places -= 1
    return places


@functools.cache
def _memory(dtype: Any) -> Array:
    """The whole address space as one array. It starts an element in, since numpy refuses null."""
    layout = {"data": (dtype.itemsize, False), "shape": (2**57,), "typestr": dtype.str}
    return np.asarray(SimpleNamespace(__array_interface__={"version": 3, **layout}))
