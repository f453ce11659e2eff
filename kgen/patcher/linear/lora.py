"""Live LoRA adapters on the linear layers of one input, which the kernels read where they lie."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from ..errors import UnsupportedError
from ..kernels import Entry, Launch
from ..norm import RMSNorm
from ..parts import Binder, Part


class Adapter(nn.Module):
    """Adds `scale * x @ A.T @ B.T`. It is the child `lora` of a linear layer in a view."""

    def __init__(self, A: Any, B: Any, scale: float) -> None:
        super().__init__()
        self._parameters.update(A=A, B=B)
        self.scale, self.dtype = scale, A.dtype

    def operands(self, alpha: float = 1.0) -> tuple[Any, ...]:
        """A, B and the scale, as the kernels take them."""
        return (*self._parameters.values(), self.scale * alpha)


class Lora(Part):
    """The part of a projection's first adapter stands for all of them."""

    def bind(
        self,
        binder: Binder,
        parent: Binder,
        names: Sequence[str],
        widths: Sequence[int],
        norm: RMSNorm | None,
        activation: str | None,
        alpha: float | None,
    ) -> None:
        self._widths, self._alpha, self._normalizes = widths, alpha or 1.0, norm is not None
        adapters = [
            parent[name]["lora"] for name in names if "lora" in parent[name].module._modules
        ]
        for adapter in adapters:
            adapter.claim("scale", "dtype", others=["A", "B"])
        if len({(each.module.A.shape, each.module.dtype) for each in adapters}) > 1:
            raise UnsupportedError(
                f"the adapters of its {', '.join(names)} differ in rank or dtype"
            )
        (rank, k), self.gates = (
            binder.module.A.shape,
            bool(activation) and len(adapters) == len(names),
        )
        entry: Entry = {"k": k, "rank": rank, "adapters": 2 if self.gates else len(adapters)}
        entry["weight_dtype"] = str(binder.module.dtype).removeprefix("torch.")
        entry |= {"epilogue": f"{activation}_mul"} if self.gates else {}
        entry |= {"prologue": "rmsnorm", **norm.parameters} if norm else {}
        self._kernel = parent.kernel("lora", f"LoRA on {', '.join(names)}", **entry)

    def add(self, launch: Launch, members: Any, x: Any, y: torch.Tensor, last: Any) -> Any:
        """`y` has the base layers' results side by side, and `last` is the norm's weight."""
        layers: list[tuple[Any, ...]] = []
        for member, own in zip(members, y.split_with_sizes(self._widths, 1), strict=True):
            if (adapter := member._modules.get("lora")) is not None:
                layers.append((own, *adapter.operands(self._alpha)))
        if self.gates and len(layers) == 1:  # one layer has both halves
            own, A, B, scale = layers[0]
            layers = [(h, A, b, scale) for h, b in zip(own.chunk(2, 1), B.chunk(2), strict=True)]
        out = launch(self._kernel, x, *sum(layers, ()), *[last] * self._normalizes)
        return out if self.gates else y


MODULE = __name__
PARTS = {"Adapter": Lora()}
