"""Lays the weights of sibling linear layers end to end, so that one GEMM serves them all."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from kgen.patching.sources import Source
from kgen.patching.swap import UnsupportedError, can_serve, require_plain


class Stack:
    """Each parameter becomes a view of one tensor, and nothing else holds that tensor.

    So there is no second copy, later changes to the weights are seen, and moving the model frees
    it. After such a move the layers simply run one by one again.
    """

    def __init__(self, linears: Sequence[Any], source: Source, **parameters: Any) -> None:
        if any(type(linear) is not nn.Linear for linear in linears):
            raise UnsupportedError("its projections are not plain linear layers")
        require_plain(parameter for linear in linears for parameter in linear.parameters())
        forms = {
            (m.in_features, m.bias is not None, m.weight.dtype, m.weight.device) for m in linears
        }
        if len(forms) > 1:
            raise UnsupportedError("its projections differ in width, bias, dtype or device")
        k, bias, self._dtype, _ = forms.pop()
        self._linears, self._names = linears, ("weight", "bias") if bias else ("weight",)
        self.widths = [linear.out_features for linear in linears]
        self.kernel = source.find(
            "gemm", n=sum(self.widths), k=k, dtype=self._dtype, bias=bias, **parameters
        )

    def join(self) -> None:
        for group in self._groups():
            with torch.inference_mode(group[0].is_inference()):
                joined = torch.cat([parameter.data for parameter in group])
                for parameter, rows in zip(group, joined.split(self.widths), strict=True):
                    parameter.data = rows

    def separate(self) -> None:
        for group in self._groups():
            if _joined(group) is not None:
                for parameter in group:
                    with torch.inference_mode(parameter.is_inference()):
                        parameter.data = parameter.data.clone()

    def run(self, x: torch.Tensor) -> torch.Tensor | None:
        """The kernel's result, or None if the layers must run one by one."""
        if torch.compiler.is_compiling():  # it cannot trace addresses
            return None
        groups = self._groups()
        if not can_serve(self._dtype, x, *(parameter for group in groups for parameter in group)):
            return None
        operands = [_joined(group) for group in groups]
        if any(operand is None for operand in operands):
            return None
        result: torch.Tensor = self.kernel.run(x, *operands)
        return result

    def _groups(self) -> list[list[torch.Tensor]]:
        return [[getattr(linear, name) for linear in self._linears] for name in self._names]


def _joined(group: Sequence[torch.Tensor]) -> torch.Tensor | None:
    first, storage = group[0], group[0].untyped_storage()
    address = storage.data_ptr()
    for tensor in group:
        if tensor.data_ptr() != address or not tensor.is_contiguous():
            return None
        address += tensor.nbytes
    if address != storage.data_ptr() + storage.nbytes():  # neighbours by chance, not one tensor
        return None
    rows = sum(map(len, group))
    return first.detach().as_strided((rows, *first.shape[1:]), first.stride())
