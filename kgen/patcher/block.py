"""A whole decoder layer as a few kernels, around an attention that its caller supplies."""

import sys
from collections.abc import Callable
from typing import Any

import torch

from . import anatomy, attending, guard, mixture, probes, shards
from .anatomy import Branch, Parts
from .architectures import Architecture
from .guard import UnsupportedError
from .kernels import Kernels, KernelSet, Launch
from .quantized.stacking import apart

_OLDEST_TRANSFORMERS = (5, 17)  # the descriptions are tested from this release on
_FEWEST_FP8_ROWS = 512  # fewer need narrower tiles, or a split of K, which cannot round a result


class Block:
    """It holds no module, so copies of a layer can share it."""

    def __init__(self, layer: Any, architecture: Architecture, kernels: Kernels) -> None:
        version = sys.modules["transformers"].__version__
        if tuple(map(int, version.split(".")[:2])) < _OLDEST_TRANSFORMERS:
            raise UnsupportedError(f"whole layers need transformers 5.17 or later, not {version}")
        self.architecture, self.modeling = architecture, sys.modules[type(layer).__module__]
        settings = anatomy.expected_modules(layer, architecture)
        guard.require_stock(*layer.modules())
        parts = anatomy.find(layer, architecture, apart=("qkv", "gate_up"))
        self.sizes = anatomy.measure(parts, architecture)
        self.watch = guard.Watch(layer, settings, shards.WRAPPERS if self.sizes.ranks > 1 else ())
        anatomy.require_shapes(parts, self.sizes)
        guard.require_plain([*parts.tensors, *parts.packed])
        self._apart, self._passes_on_fp8 = self.sizes.apart, self.sizes.passes_on_fp8
        if self.sizes.ranks > 1:
            anatomy.require_styles(parts, self.sizes)
        probes.require_layer(layer, kernels, self.sizes)
        self.kernels = KernelSet(kernels, self.sizes.block_kernels(), parts.tensors[0].dtype)

    def inspect(self, layer: Any, x: Any) -> Parts | str:
        """As `parts_of`, for a caller that attends as the config says, with kernels of its own."""
        parts = self.parts_of(layer, x)
        if isinstance(parts, str):
            return parts
        return attending.departure_from_config(self.sizes, layer.self_attn) or parts

    def parts_of(self, layer: Any, x: Any) -> Parts | str:
        """Or why it cannot stand in for this layer now, on activations like `x`."""
        if reason := self.watch.change(layer):
            return reason
        parts = anatomy.find(layer, self.architecture, self._apart)
        if reason := guard.tensors(x, *parts.tensors, *parts.packed) or guard.dtypes(x):
            return reason
        dtype, attention = x.dtype, layer.self_attn
        if any(t.dtype != dtype for t in parts.tensors) or guard.autocast_dtype(x) not in (
            None,
            dtype,
        ):
            return "its weights are not in the dtype that it must compute in"
        dropouts = (getattr(layer, name) for name in self.architecture.dropouts)
        if (attention.training and attention.attention_dropout) or any(
            d.training and d.p for d in dropouts
        ):
            return "dropout is on"
        if self.architecture.clips_qkv and attention.config.clip_qkv is not None:
            return "it clips its queries, keys and values"
        return parts if parts.experts is None else mixture.objection(layer.mlp) or parts

    def run(
        self, launch: Launch, parts: Parts, x: torch.Tensor, attend: Callable[[Any], torch.Tensor]
    ) -> torch.Tensor:
        return self.after_attention(launch, parts, x, attend(self.qkv(launch, parts, x)))

    def qkv(self, launch: Launch, parts: Parts, x: torch.Tensor) -> torch.Tensor:
        attention = parts.attention
        qkv = self._open(launch, "qkv", attention, x, attention.norm_before)
        return shards.gathered(qkv, attention.opening) if self.sizes.gathers_qkv else qkv

    def after_attention(
        self, launch: Launch, parts: Parts, x: torch.Tensor, attended: torch.Tensor
    ) -> torch.Tensor:
        x, mlp = self._close(launch, "o", parts.attention, x, attended), parts.mlp
        if parts.experts is not None:
            normalized, shared = launch("mlp_norm", x, *mlp.norm_before), []
            if mlp.opening:
                gate_up = self._open(launch, "shared_gate_up", mlp, normalized, [])
                gated = self._gated(parts.layer.mlp.shared_expert, gate_up)
                shared = [launch("shared_down", gated, *mlp.closing_operands)]
            return parts.experts.run(launch, normalized, *shared, x)

        if self._passes_on_fp8 and _gains_from_fp8(x):
            rounded = launch("fp8_gate_up", x, *mlp.opening_operands[0], *mlp.norm_before)
            return self._close(launch, "fp8_down", mlp, x, *rounded)
        gate_up = self._open(launch, "gate_up", mlp, x, mlp.norm_before)
        if self.sizes.gathers_gate_up:
            gate_up = shards.gathered(gate_up, mlp.opening)
        return self._close(launch, "down", mlp, x, self._gated(parts.layer.mlp, gate_up))

    def query_scales(self, layer: Any, position_ids: torch.Tensor) -> torch.Tensor:
        """As `[batch, 1, tokens, 1]`."""
        config = layer.self_attn.config
        return attending.query_scales(self.architecture, self.modeling, config, position_ids)

    def _open(
        self, launch: Launch, role: str, branch: Branch, x: torch.Tensor, norm: list[torch.Tensor]
    ) -> torch.Tensor:
        if role.removeprefix("shared_") not in self._apart:
            return launch(role, x, *branch.opening_operands[0], *norm)
        launches = enumerate(branch.opening_operands)
        return torch.cat([launch(apart(role, i), x, *each, *norm) for i, each in launches], -1)

    def _gated(self, mlp: Any, gate_up: torch.Tensor) -> torch.Tensor:
        """Unless its kernel has done that."""
        if not (self.sizes.gathers_gate_up or "gate_up" in self._apart):
            return gate_up
        gate, up = gate_up.chunk(2, dim=-1)
        gated: torch.Tensor = getattr(mlp, self.architecture.activation)(gate) * up
        return gated

    def _close(
        self, launch: Launch, role: str, branch: Branch, x: torch.Tensor, *inner: torch.Tensor
    ) -> torch.Tensor:
        """`inner` is the projection's input, and any scales of it."""
        if self.sizes.ranks > 1:
            columns = shards.own_columns(inner[0], branch.closing)
            result = shards.summed(
                launch(role, columns, branch.closing_operands[0]), branch.closing
            )
        elif branch.norm_after:
            result = launch(role, *inner, *branch.closing_operands)
        else:
            return launch(role, *inner, *branch.closing_operands, x)
        if branch.norm_after:
            return launch("norm", result, x, *branch.norm_after)
        return torch.add(x, result, alpha=self.sizes.residual_multiplier)


def _gains_from_fp8(x: torch.Tensor) -> bool:
    return x.numel() >= _FEWEST_FP8_ROWS * x.shape[-1] and guard.has_fp8_cores(x)
