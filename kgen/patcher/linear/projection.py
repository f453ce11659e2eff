"""Linear layers of one input, with the norm before them and the gating or the add after them."""

from functools import partial
from typing import Any

import torch

from ..errors import UnsupportedError
from ..kernels import Entry, Launch
from ..norm import RMSNorm
from ..parts import Binder, Part
from . import Linear, sharded


class Projection:
    """One launch that reads each weight where it lies, or one for each if their formats differ."""

    def __init__(
        self,
        binder: Binder,
        *names: str,
        norm: RMSNorm | None = None,
        activation: str | None = None,
        alpha: float | None = None,
        split: sharded.Split | None = None,
        early_loads: bool = True,
        epilogue: str | None = None,
    ) -> None:
        """`names` are children of the binder's module. An empty one is that module itself.

        With an `activation`, it gives `activation(first half) * second half` if `is_gated`. With
        `alpha`, it gives `residual + alpha * product`. `split` says how several GPUs share it.
        Any other `epilogue` is left out if there are adapters.
        """
        linears = [binder[name].bind(Linear) for name in names]
        self.linear, self.widths = linears[0], [linear.n for linear in linears]
        self.n, self.k, self.names, self._alpha = sum(self.widths), linears[0].k, names, alpha
        if len({(linear.k, linear.has_bias) for linear in linears}) > 1:
            raise UnsupportedError(f"its {', '.join(names)} differ in width or in their biases")
        entry: Entry = {"family": "gemm", "n": self.n, "k": self.k}
        entry |= {"bias": True} if self.linear.has_bias else {}
        entry |= {"early_loads": True} if early_loads else {}
        entry |= {"prologue": "rmsnorm", **norm.parameters} if norm else {}
        ends = [self.n // 2] if activation else self.widths[:-1]
        is_alike = len({linear.form for linear in linears}) == 1
        self.is_fused = is_alike and not any(end % self.linear.row_block for end in ends)
        self.adapters: Any = None  # a view for `generate` has live ones as their layers' children
        if adapted := [name for name in names if "lora" in binder[name].module._modules]:
            own = (binder, names, self.widths, norm, activation, alpha)
            self.adapters = binder[adapted[0]]["lora"].bind(Part, *own)
        if self.is_fused and activation and not adapted:
            entry["epilogue"] = f"{activation}_mul"
        elif epilogue and not adapted:
            entry["epilogue"] = epilogue
        elif alpha is not None:
            entry |= {"epilogue": "add"} | ({} if alpha == 1 else {"alpha": alpha})

        self._split: Any = None
        if (ranks := sharded.ranks(binder[names[0]])) > 1:
            if split is None or adapted or any(linear.form for linear in linears):
                raise UnsupportedError(f"no kernel takes shards of its {', '.join(names)}")
            self._split, binder.binding.is_sharded = sharded.part_in(binder).split(split), True
            entry = self._split.entry(entry, self.members(binder.module), ranks)
        gates = self.adapters.gates if adapted else entry.get("epilogue", "").endswith("_mul")
        self.is_gated, self.entry = gates, entry
        if self.is_fused:
            entry |= {"parts": len(names)} if len(names) > 3 else {}
            self.kernels = [binder.kernel(use=", ".join(names), **self.linear.entry(entry))]
        else:
            self._linears, self.kernels = linears, []
            for name, linear in zip(names, linears, strict=True):
                self.kernels.append(binder[name].kernel(**linear.entry(entry | {"n": linear.n})))

    def __call__(self, launch: Launch, module: Any, x: Any, last: Any = None) -> Any:
        """`x` may be a tuple with its scales. `last` is the norm's weight, or the residual."""
        inputs, others = x if isinstance(x, tuple) else (x,), () if last is None else (last,)
        members = self.members(module)
        if self._split is not None:
            product = partial(launch, self.kernels[0])
            return self._split.run(product, members, x, others, self._alpha)
        if self.is_fused:
            y = launch(self.kernels[0], *inputs, *self.linear.operands(members), *others)
        else:
            launches = zip(self.kernels, self._linears, members, strict=True)
            y = torch.cat([launch(k, x, *own.operands([m]), *others) for k, own, m in launches], -1)
        return y if self.adapters is None else self.adapters.add(launch, members, x, y, last)

    def members(self, module: Any) -> list[Any]:
        return [module._modules[name] if name else module for name in self.names]
