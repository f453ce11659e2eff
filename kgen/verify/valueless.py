"""Spares host code the work that it leaves to torch, in a call whose results nothing reads."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, partialmethod
from typing import Any
from unittest import mock

import torch

_PRODUCTS = ("addmm", "bmm", "mm")
_LARGE = 2**20  # elements
# For each method that may copy a tensor: whether it would, and how its copy differs.
_COPIES: dict[str, tuple[Callable[[torch.Tensor], bool], dict[str, Any]]] = {
    "contiguous": (lambda t: not t.is_contiguous(), {"memory_format": torch.contiguous_format}),
    "float": (lambda t: t.dtype != torch.float32, {"dtype": torch.float32}),
    "resolve_neg": (torch.Tensor.is_neg, {}),
}


@contextmanager
def skipping_torch() -> Iterator[None]:
    """Products and copies of a model's weights would take a CPU minutes."""
    products: dict[str, Any] = {name: partial(_product, getattr(torch, name)) for name in _PRODUCTS}
    copies: dict[str, Any] = {
        name: partialmethod(_copy, getattr(torch.Tensor, name), *form)
        for name, form in _COPIES.items()
    }
    with mock.patch.multiple(torch, **products), mock.patch.multiple(torch.Tensor, **copies):
        yield


def _product(original: Callable[..., Any], *operands: Any, **keywords: Any) -> Any:
    return original(*operands, **keywords) if keywords.get("out") is None else keywords["out"]


def _copy(
    tensor: torch.Tensor,
    original: Callable[..., Any],
    would_copy: Callable[[torch.Tensor], bool],
    form: dict[str, Any],
    **keywords: Any,
) -> Any:
    is_recorded = tensor.requires_grad and torch.is_grad_enabled()
    if keywords or is_recorded or tensor.numel() < _LARGE or not would_copy(tensor):
        return original(tensor, **keywords)
    return torch.empty_like(tensor, **form)
