"""Tells whether the addresses of one access lie inside an argument of the running kernel."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch


class Bounds:
    def __init__(self) -> None:
        self._spans: list[tuple[int, int]] = []

    def reset(self, arguments: Iterable[object]) -> None:
        self._spans = []
        self._add(arguments)

    def check(self, access: str, addresses: np.ndarray[Any, Any], mask: Any, itemsize: int) -> None:
        """One access must stay within one tensor, or it could stray into a neighbour unseen."""
        if mask is not None and not mask.all():
            addresses = addresses[np.broadcast_to(mask, addresses.shape).astype(bool)]
        if addresses.size == 0:
            return
        first, end = int(addresses.min()), int(addresses.max()) + itemsize
        if not any(start <= first and end <= stop for start, stop in self._spans):
            raise IndexError(f"out-of-bounds {access}")

    def _add(self, arguments: Iterable[object]) -> None:
        for argument in arguments:
            if isinstance(argument, tuple):
                self._add(argument)
            elif hasattr(argument, "block_shape"):  # a tensor descriptor
                self._add([getattr(argument, "base", None)])
            elif isinstance(argument, torch.Tensor) and argument.numel():
                steps = zip(argument.shape, argument.stride(), strict=True)
                elements = 1 + sum((size - 1) * stride for size, stride in steps)
                start = argument.data_ptr()
                self._spans.append((start, start + elements * argument.itemsize))
