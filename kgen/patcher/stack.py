"""Linear layers of one input, as one launch of a GEMM that reads each weight where it lies."""

from collections.abc import Sequence
from typing import Any

import torch

from . import guard, linears
from .kernels import Kernels, request
from .quantized import stacking
from .report import Patch
from .swap import Declined


class Stack:
    def __init__(self, members: Sequence[Any], kernels: Kernels, **parameters: Any) -> None:
        if not all(map(linears.is_linear, members)):
            raise guard.UnsupportedError("its projections are not plain linear layers")
        guard.require_stock(*members)
        guard.require_unpatched(*members)
        for member in members:
            tensors: list[torch.Tensor] = []
            linears.operands([member], tensors, tensors, local=False)
            guard.require_plain(tensors, offloaded=hasattr(member, "_hf_hook"))
        # Sizes come from the weights, of which tensor parallelism may have left only a shard.
        forms = {(linears.shape(m)[1:], m.bias is None, linears.dtype(m)) for m in members}
        first, self.widths = members[0], [linears.shape(member)[0] for member in members]
        if len(forms) > 1 or len(linears.shape(first)) != 2 or not all(self.widths):
            raise guard.UnsupportedError("its projections differ in width, bias or dtype")
        if "epilogue" in parameters and len(set(self.widths)) > 1:
            raise guard.UnsupportedError("its gate and its up projection differ in size")
        if not linears.weights(members).share_a_launch(self.widths, "epilogue" in parameters):
            raise guard.UnsupportedError("its projections are packed so that each needs a launch")

        self._depth, self._is_packed = linears.shape(first)[1], bool(linears.packing(first))
        sizes = {"n": sum(self.widths), "k": self._depth, "bias": first.bias is not None}
        entry = stacking.packed({"family": "gemm", **sizes, **parameters}, linears.packing(first))
        self._kernels, self._request = kernels, request(**entry)
        self.kernel = kernels.require(self._request, dtype=linears.dtype(first))
        if len(members) > 1 and self.kernel.format < 2:
            raise guard.UnsupportedError(f"{self.kernel.name} takes one weight; render it again")

    def run(self, patch: Patch, members: Sequence[Any], x: Any) -> torch.Tensor | Declined:
        plain: list[torch.Tensor] = []
        packed: list[torch.Tensor] = []
        operands = linears.operands(members, plain, packed, local=False)
        reason = guard.tensors(x, *plain, *packed) or guard.dtypes(x, *plain)
        if reason is not None:
            return Declined(reason)
        dtype = guard.autocast_dtype(x) or x.dtype
        if any(each.dtype != dtype for each in [*plain, *(members if self._is_packed else ())]):
            return Declined(f"its weights are not {dtype}, which it must compute in")
        if x.ndim == 0 or x.shape[-1] != self._depth:
            return Declined("its input has the wrong shape")
        kernel = self._kernels.get(self._request, dtype=dtype)
        if isinstance(kernel, str):
            return Declined(kernel)

        patch.count_call(kernel.name)
        result: torch.Tensor = kernel.run(x.to(dtype), *operands)
        return result
