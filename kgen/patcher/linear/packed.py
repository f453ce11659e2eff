"""The format of FP8, FP4, int4 and int8 weights that stay packed."""

import copy
import functools
from collections.abc import Sequence
from typing import Any

import torch

from ..kernels import Entry
from ..parts import Binder
from ..quantized.modules import PackedLinear
from ..tracing import untraced
from . import Linear
from .projection import Projection

_FEWEST_FP8_ROWS = 512  # fewer need narrower tiles, or a split of K, which cannot round a result


class Packed(Linear):
    def bind(self, binder: Binder) -> None:
        module = binder.module
        self.n, self.k, self.dtype = module.out_features, module.in_features, module.dtype
        self._scheme, self.has_bias = module.scheme, module.bias is not None
        self.form = (module.scheme, module.order_digest, module.scales.dtype)
        self.row_block = module.scheme.scale_rows
        self.takes_fp8 = module.scheme.suits_fp8_cores(self.k)
        names = ("packed", "scales", "zeros", "row_scales", "order", "bias")
        self.names = [name for name in names if getattr(module, name) is not None]
        settings = ("scheme", "order_digest", "in_features", "out_features")
        others = ["packed", "scales", "row_scales", "order"]
        binder.claim(*settings, weights=["zeros", "bias"], others=others)

    def entry(self, dense: Entry) -> Entry:
        return dense | {"family": "quantized_gemm", **self._scheme.parameters}

    def operands(self, modules: Sequence[Any]) -> list[Any]:
        found = super().operands(modules)
        if len(modules) > 1 and "order" in self.names:  # which they all share
            found[self.names.index("order")] = modules[0].order
        return found

    def joined_in_fp8(self, binder: Binder, gating: Projection, down: Projection) -> Any:
        plain = (gating, down)
        takes_fp8 = all(getattr(p.linear, "takes_fp8", False) and not p.adapters for p in plain)
        # A shared expert is too narrow to gain from this.
        if not takes_fp8 or not gating.is_gated or "shared_expert" in binder.path:
            return None
        gating = _for_many_rows(gating, binder, fp8_output=True)
        joined = gating, _for_many_rows(down, binder, fp8_input=True)
        return lambda x: joined if _gains_from_fp8(x) else plain


def _for_many_rows(projection: Projection, binder: Binder, **parameters: Any) -> Projection:
    """The same, through a kernel that has these further parameters."""
    twin, entry = copy.copy(projection), projection.linear.entry(projection.entry) | parameters
    entry.pop("early_loads", None)
    twin.kernels = [binder.kernel(use=f"{', '.join(projection.names)}, for many rows", **entry)]
    return twin


def _gains_from_fp8(x: torch.Tensor) -> bool:
    return x.numel() >= _FEWEST_FP8_ROWS * x.shape[-1] and _has_fp8_cores(x.get_device())


@untraced
def _has_fp8_cores(gpu: int) -> bool:
    return gpu >= 0 and torch.version.hip is None and _capability(gpu) >= (8, 9)


_capability = functools.cache(torch.cuda.get_device_capability)

MODULE = PackedLinear.__module__
PARTS = {"PackedLinear": Packed()}
