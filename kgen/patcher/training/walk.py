"""Goes through a model, and swaps each module that a kernel with a backward pass can serve."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from .. import pairformer
from ..architectures import Architecture, identify
from ..generation import generate
from ..guard import UnsupportedError, require_unpatched
from ..kernels import Kernels
from ..report import Patch
from ..swap import Swap
from . import guard, sizes
from .attention import Attention
from .head import HeadAndLoss
from .layer import DecoderLayer
from .modules import GatedMlp, Norm


class Walk:
    def __init__(self, model: nn.Module, kernels: Kernels, patch: Patch, keep_logits: bool) -> None:
        self._kernels, self._patch, self._keep_logits = kernels, patch, keep_logits
        self._names = {module: name for name, module in model.named_modules()}
        self._served: set[nn.Module] = set()

    def swap_modules(self) -> None:
        for module, name in self._names.items():
            if generate.generates(module):
                generate.install(self._patch, name, module, self._kernels)
            architecture, role = identify(guard.unwrapped(module))
            if module in self._served:
                continue
            if architecture is None:
                self._swap(module, partial(pairformer.swap_for, backward=True))
            elif role == "RMSNorm":
                self._swap(module, partial(Norm, architecture=architecture))
            elif role == "ForCausalLM" and not self._keep_logits:
                self._swap(module, partial(HeadAndLoss, architecture=architecture))
            elif role == "DecoderLayer":
                self._swap_layer(module, architecture)
            else:
                self._leave(module)

    def _swap_layer(self, layer: Any, architecture: Architecture) -> None:
        """Its modules keep kernels of their own, for the calls that the whole layer declines."""
        try:
            measured = sizes.measure(layer, architecture)
        except UnsupportedError as reason:
            self._patch.left[self._names[layer]] = str(reason)
            return
        if identify(guard.unwrapped(layer.mlp)) == (architecture, "MLP"):
            self._swap(layer.mlp, partial(GatedMlp, layer=measured))
        if identify(guard.unwrapped(layer.self_attn)) == (architecture, "Attention"):
            attention = self._swap(layer.self_attn, partial(Attention, sizes=measured))
            if isinstance(attention, Attention):
                self._swap(layer, partial(DecoderLayer, attention=attention))

    def _swap(self, module: Any, make: Callable[..., Swap | None]) -> Swap | None:
        name = self._names[module]
        try:
            swap = make(guard.unwrapped(module), self._kernels)
            if swap is None:
                self._leave(module)
                return None
            parts = [module.get_submodule(path) for path in swap.parts]
            require_unpatched(module, *parts)
        except UnsupportedError as reason:
            self._patch.left[name] = str(reason)
            return None
        if isinstance(swap, guard.TrainingSwap):
            swap.name = name
        swap.install(self._patch, module)
        self._served.update(parts)
        self._patch.swapped[name] = swap.kernel_name
        return swap

    def _leave(self, module: nn.Module) -> None:
        if next(module.parameters(recurse=False), None) is not None:
            reason = f"kgen does not patch {type(module).__name__} for training"
            self._patch.left[self._names[module]] = reason
