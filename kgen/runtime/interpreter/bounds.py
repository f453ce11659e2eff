"""Refuses any access that does not lie inside one argument of the running kernel."""

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from triton.runtime import interpreter

from kgen.runtime.interpreter.wrapping import Builder, Patch, wraps


@functools.cache
def install() -> None:
    bounds = _Bounds()

    @wraps(interpreter.GridExecutor, "_init_args_hst")
    def launch(original: Patch, executor: Any, *arguments: Any) -> Any:
        positional, keywords = original(executor, *arguments)
        bounds.reset([*positional, *keywords.values()])
        return positional, keywords

    def guard(method: str, access: str, pointer_at: int, mask_at: int | None) -> None:
        @wraps(Builder, method)
        def checked(original: Patch, builder: Any, *arguments: Any, **keywords: Any) -> Any:
            pointers = arguments[pointer_at]
            mask = None if mask_at is None else np.asarray(arguments[mask_at].data)
            itemsize = max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
            bounds.check(access, pointers.data, mask, itemsize)
            return original(builder, *arguments, **keywords)

    guard("create_masked_load", "load", pointer_at=0, mask_at=1)
    guard("create_masked_store", "store", pointer_at=0, mask_at=2)
    guard("create_atomic_rmw", "atomic", pointer_at=1, mask_at=3)
    guard("create_atomic_cas", "atomic", pointer_at=0, mask_at=None)


class _Bounds:
    def __init__(self) -> None:
        self._spans: list[tuple[int, int]] = []
        self._tuples: list[list[tuple[int, int]]] = []

    def reset(self, arguments: Iterable[object]) -> None:
        self._spans, self._tuples = [], []
        self._add(arguments)

    def check(self, access: str, addresses: np.ndarray[Any, Any], mask: Any, itemsize: int) -> None:
        """One access must stay within one tensor, or it could stray into a neighbour unseen.

        The tensors of a tuple count as one, since a block may take a bias from each of its parts.
        """
        if mask is not None and not mask.all():
            if mask.shape != addresses.shape:
                mask = np.broadcast_to(mask, addresses.shape)
            addresses = addresses[mask.astype(bool, copy=False)]
        if addresses.size == 0:
            return
        first, end = int(addresses.min()), int(addresses.max()) + itemsize
        if any(start <= first and end <= stop for start, stop in self._spans):
            return
        for spans in self._tuples:
            inside = [
                (start <= addresses) & (addresses <= stop - itemsize) for start, stop in spans
            ]
            if np.any(inside, axis=0).all():
                return
        raise IndexError(f"out-of-bounds {access}")

    def _add(self, arguments: Iterable[object]) -> None:
        for argument in arguments:
            if isinstance(argument, tuple):
                known = len(self._spans)
                self._add(argument)
                if all(isinstance(each, torch.Tensor) for each in argument):
                    self._tuples.append(self._spans[known:])
            elif hasattr(argument, "block_shape"):  # a tensor descriptor
                self._add([getattr(argument, "base", None)])
            elif isinstance(argument, torch.Tensor) and argument.numel():
                steps = zip(argument.shape, argument.stride(), strict=True)
                elements = 1 + sum((size - 1) * stride for size, stride in steps)
                start = argument.data_ptr()
                self._spans.append((start, start + elements * argument.itemsize))
