"""A whole decoder layer, whose norms and adds go into its products.

So the normalized rows are not saved, which is most of what it gains over its modules' own swaps.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from .. import anatomy, probes
from ..guard import UnsupportedError, autocast_dtype
from ..kernels import Kernels, KernelSet, Launch
from ..report import Patch
from ..residual import LayerArguments, checkpoints_itself
from ..swap import Declined
from . import guard, plan, sizes
from .attention import Attention


class DecoderLayer(guard.TrainingSwap):
    def __init__(self, layer: Any, kernels: Kernels, attention: Attention) -> None:
        self._attention, self._arguments = attention, LayerArguments(layer)
        self._architecture = architecture = attention.sizes.architecture
        self.watch_over(layer, anatomy.expected_modules(layer, architecture))
        norms = [getattr(layer, name) for name in architecture.norms if name]
        if {getattr(norm, architecture.eps_name) for norm in norms} != {attention.sizes.eps}:
            raise UnsupportedError("its norms differ in eps")
        entries = plan.layer_kernels(attention.sizes)
        for role, linears in self._linears(layer).items():
            sizes.require_fit(linears, entries[role])
        probes.require_layer(layer, kernels, attention.sizes)
        self.parts = [path for path, part in layer.named_modules() if type(part) is nn.Linear]
        self._kernels = KernelSet(kernels, entries, norms[0].weight.dtype)
        self.kernel_name = self._kernels.names

    def count_fallback(self, patch: Patch, layer: Any, reason: str) -> None:
        """Its modules then take their own kernels, and count their own fallbacks."""
        patch.list_as_left(self.name, reason)

    def objection(self, layer: Any) -> str | None:
        if reason := super().objection(layer) or self._attention.objection(layer.self_attn):
            return reason
        if reason := checkpoints_itself(layer):
            return reason
        dropouts = (getattr(layer, name) for name in self._architecture.dropouts)
        return "dropout is on" if any(each.training and each.p for each in dropouts) else None

    def attempt(self, patch: Patch, layer: Any, /, *arguments: Any, **keywords: Any) -> Any:
        given = self._arguments.by_name(arguments, keywords)
        if given is None:
            return Declined("it was called with unusual arguments")
        x, norms = given.pop("hidden_states"), self._architecture.norms
        operands = {role: sizes.operands(each) for role, each in self._linears(layer).items()}
        weights = [tensor for groups in operands.values() for group in groups for tensor in group]
        weights += [getattr(layer, name).weight for name in norms if name]
        if reason := guard.tensors(x, *weights):
            return Declined(reason)
        if any(each.dtype != x.dtype for each in weights) or autocast_dtype(x) not in (
            None,
            x.dtype,
        ):
            return Declined("its residual stream is not in the dtype of its products")
        attend = self._attention.prepared(patch, layer.self_attn, x, x.dtype, given)
        launch = self._kernels.launcher(x.dtype, patch.count_call)
        if isinstance(attend, str):
            return Declined(attend)
        if isinstance(launch, str):
            return Declined(launch)
        patch.list_as_running(self.name, self._kernels.names_in(x.dtype), with_parts=True)

        product = partial(self._product, launch, layer, operands)
        qkv = product("qkv", x, norms.before_attention)
        heads = qkv.view(*x.shape[:2], sum(self._attention.counts), self._attention.sizes.head_dim)
        q, k, v = heads.split_with_sizes(self._attention.counts, 2)
        # Attention saves v, and a view would keep q and k too. Only their norms need those.
        mixed, _ = attend(q, k, v if self._architecture.head_norms else v.contiguous())
        x = self._close(launch, layer, partial(product, "o", mixed), x, norms.after_attention)
        gated = product("gate_up", x, norms.before_mlp)
        return self._close(launch, layer, partial(product, "down", gated), x, norms.after_mlp)

    def _linears(self, layer: Any) -> dict[str, list[Any]]:
        attention, mlp = layer.self_attn, layer.mlp
        return {
            "qkv": [getattr(attention, name) for name in self._architecture.qkv],
            "o": [attention.o_proj],
            "gate_up": [getattr(mlp, name) for name in self._architecture.gate_up],
            "down": [mlp.down_proj],
        }

    @staticmethod
    def _product(
        launch: Launch,
        layer: Any,
        operands: dict[str, list[list[torch.Tensor]]],
        role: str,
        x: torch.Tensor,
        norm: str | None = None,
        residual: torch.Tensor | None = None,
    ) -> torch.Tensor:
        last = [getattr(layer, norm).weight] if norm else [] if residual is None else [residual]
        return launch(role, x, *operands[role], *last)

    @staticmethod
    def _close(
        launch: Launch, layer: Any, product: Callable[..., Any], x: torch.Tensor, norm: str | None
    ) -> Any:
        return (
            launch("norm", product(), x, getattr(layer, norm).weight)
            if norm
            else product(residual=x)
        )
