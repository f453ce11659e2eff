"""A linear layer's weight as a GEMM reads it. Any other format is a subclass of the plain one."""

from collections.abc import Hashable, Sequence
from typing import Any

from ..errors import UnsupportedError
from ..kernels import Entry
from ..parts import Binder, Part, tensor


class Linear(Part):
    form: Hashable = None  # layers of one input share a launch only if theirs are equal
    row_block = 1  # and if each of them, and each gated half, starts at a multiple of this

    def bind(self, binder: Binder) -> None:
        # compressed-tensors keeps the class, but has other tensors in the place of the weight.
        if getattr(weight := tensor(binder.module, "weight"), "ndim", 0) != 2 or not weight.numel():
            raise UnsupportedError("its projections are not plain linear layers")
        (self.n, self.k), self.dtype = weight.shape, weight.dtype
        self.has_bias = tensor(binder.module, "bias") is not None
        self.names = ["weight", "bias"] if self.has_bias else ["weight"]
        binder.claim(weights=self.names)

    def entry(self, dense: Entry) -> Entry:
        """From that of the plain GEMM."""
        return dense

    def joined_in_fp8(self, binder: Binder, gating: Any, down: Any) -> Any:
        """If an MLP may gain from FP8 between these projections: what gives those for an input."""

    def operands(self, modules: Sequence[Any]) -> list[Any]:
        """What that kernel takes after its input, for the modules that share its launch."""
        if len(modules) == 1:
            return [tensor(modules[0], name) for name in self.names]
        return [[tensor(module, name) for module in modules] for name in self.names]
