"""The triangle multiplication modules of Boltz and OpenFold, known by their layers' names."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from kgen.patching.sources import Source
from kgen.patching.swap import (
    Swap,
    UnsupportedError,
    has_hooks,
    needs_gradients,
    require_plain,
    runs_kernels,
)

# For each of a module's layers, the kernel's weights that it holds. Two names are its two halves.
Layers = dict[str, tuple[str, ...]]
_BOLTZ: Layers = {
    "norm_in": ("norm",),
    "p_in": ("left_proj", "right_proj"),
    "g_in": ("left_gate", "right_gate"),
    "norm_out": ("to_out_norm",),
    "p_out": ("to_out",),
    "g_out": ("out_gate",),
}
_OPENFOLD_COMMON: Layers = {
    "layer_norm_in": ("norm",),
    "layer_norm_out": ("to_out_norm",),
    "linear_z": ("to_out",),
    "linear_g": ("out_gate",),
}
_OPENFOLD = _OPENFOLD_COMMON | {
    "linear_a_p": ("left_proj",),
    "linear_b_p": ("right_proj",),
    "linear_a_g": ("left_gate",),
    "linear_b_g": ("right_gate",),
}
_OPENFOLD_FUSED = _OPENFOLD_COMMON | {
    "linear_ab_p": ("left_proj", "right_proj"),
    "linear_ab_g": ("left_gate", "right_gate"),
}


def is_triangle(module: nn.Module) -> bool:
    return _layers_of(module) is not None


def swap_for(module: nn.Module, source: Source) -> Swap | None:
    layers = _layers_of(module)
    if layers is None:
        return None
    return (_Boltz if layers is _BOLTZ else _OpenFold)(module, layers, source)


def _layers_of(module: nn.Module) -> Layers | None:
    if "TriangleMultiplicat" not in type(module).__name__:
        return None
    holders = {name.partition(".")[0] for name, _ in module.named_parameters()}
    return next(
        (known for known in (_BOLTZ, _OPENFOLD, _OPENFOLD_FUSED) if holders == set(known)), None
    )


class _Triangle(Swap):
    def __init__(self, module: Any, layers: Layers, source: Source) -> None:
        self.module, self._layers, self._source = module, layers, source
        self.parts = [getattr(module, name) for name in layers]
        require_plain(module.parameters())
        weights = self._weights()
        epsilons = {part.eps for part in self.parts if hasattr(part, "eps")}
        biases = {part.bias is not None for part in self.parts if not hasattr(part, "eps")}
        if len(epsilons) != 1 or len(biases) != 1:
            raise UnsupportedError("its layers differ in their eps or in having a bias")
        dim, hidden_dim = weights["to_out.weight"].shape
        self._parameters = {
            "dim": dim,
            "hidden_dim": hidden_dim,
            "direction": "outgoing" if self._is_outgoing() else "incoming",
            "gate": "output",
            "bias": biases.pop(),
            "eps": epsilons.pop(),
        }
        # Under autocast, the dtypes are not known before a call.
        self._runs: dict[tuple[torch.dtype, torch.dtype], Callable[..., Any] | None] = {}
        super().__init__(module, self._first_kernel_name(weights["to_out.weight"].dtype))

    @abstractmethod
    def _is_outgoing(self) -> bool: ...

    def _update(self, x: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor | None:
        """The kernel's result, or None if this call must take the original path."""
        weights = self._weights()
        inputs = [x] if mask is None else [x, mask]
        if (
            not runs_kernels(x)
            or needs_gradients(*inputs, *self.module.parameters())
            or has_hooks(*self.parts)
            or x.dim() < 3
            or x.shape[-3] != x.shape[-2]  # a shard of the pair representation
            or any(weight.dtype not in (x.dtype, torch.float32) for weight in weights.values())
        ):
            return None
        autocast = torch.is_autocast_enabled(x.device.type)
        compute_dtype = torch.get_autocast_dtype(x.device.type) if autocast else x.dtype
        run = self._run_for(x.dtype, compute_dtype)
        if run is None:
            return None
        if mask is not None:
            mask = mask.expand(x.shape[:-1]).reshape(-1, *x.shape[-3:-1])
        with torch.autocast(x.device.type, enabled=False):
            update: torch.Tensor = run(x.reshape(-1, *x.shape[-3:]), mask, weights)
        return update.view(x.shape).to(compute_dtype)

    def _weights(self) -> dict[str, torch.Tensor]:
        weights = {}
        for layer, names in self._layers.items():
            for kind, tensor in getattr(self.module, layer).named_parameters():
                for name, half in zip(names, tensor.detach().chunk(len(names)), strict=True):
                    weights[f"{name}.{kind}"] = half
        return weights

    def _run_for(self, dtype: torch.dtype, compute_dtype: torch.dtype) -> Callable[..., Any] | None:
        if (dtype, compute_dtype) not in self._runs:
            try:
                run = self._find(dtype, compute_dtype).run
            except UnsupportedError:
                run = None
            self._runs[dtype, compute_dtype] = run
        return self._runs[dtype, compute_dtype]

    def _find(self, dtype: torch.dtype, compute_dtype: torch.dtype) -> Any:
        return self._source.find(
            "trimul", dtype=dtype, compute_dtype=compute_dtype, **self._parameters
        )

    def _first_kernel_name(self, dtype: torch.dtype) -> str:
        """A vendored folder may hold only the kernel that float32 weights need under autocast."""
        usual = [(dtype, dtype)]
        if dtype == torch.float32:
            usual += [(x, half) for half in (torch.bfloat16, torch.float16) for x in (half, dtype)]
        reasons = []
        for dtypes in usual:
            try:
                return str(self._find(*dtypes).name)
            except UnsupportedError as reason:
                reasons.append(reason)
        raise reasons[0]


class _Boltz(_Triangle):
    def _is_outgoing(self) -> bool:
        name = type(self.module).__name__
        if not name.endswith(("Outgoing", "Incoming")):
            raise UnsupportedError("its class name does not tell its direction")
        return name.endswith("Outgoing")

    def forward(self, x: torch.Tensor, mask: torch.Tensor, *others: Any, **keywords: Any) -> Any:
        update = self._update(x, mask)
        return self.original(x, mask, *others, **keywords) if update is None else update


class _OpenFold(_Triangle):
    def _is_outgoing(self) -> bool:
        if not hasattr(self.module, "_outgoing"):
            raise UnsupportedError("it has no `_outgoing` to tell its direction")
        return bool(self.module._outgoing)

    def forward(
        self, z: torch.Tensor, mask: torch.Tensor | None = None, *others: Any, **keywords: Any
    ) -> Any:
        update = self._update(z, mask)
        if update is None:
            return self.original(z, mask, *others, **keywords)
        options = dict(zip(("inplace_safe", "_add_with_inplace"), others, strict=False)) | keywords
        if not options.get("inplace_safe"):
            return update
        return z.add_(update) if options.get("_add_with_inplace") else z.copy_(update)
