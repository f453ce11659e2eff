"""Quantized experts that a checkpoint holds in stacks: gpt-oss's MXFP4, or FP8."""

from typing import Any

import torch

from ...quantized import layout
from ...quantized.experts import PackedExperts
from ...quantized.modules import PackedWeight
from .errors import CheckpointError
from .formats import require_finite, split_nibbles
from .inventory import FLOATS, Inventory
from .quant_config import Form


class StoredStacks:
    """Their tensors are claimed and checked at once, and read later."""

    def __init__(self, path: str, module: Any, inventory: Inventory, form: Form) -> None:
        self._form, self._stored, self.size, scheme = form, [], 0, form.scheme
        if scheme.weights not in ("mxfp4", "fp8"):
            raise CheckpointError(f"{path} is stored in stacks, which need MXFP4 or FP8")
        for name in names_of(module):
            stack, name = getattr(module, name), f"{path}.{name}"
            count, n, k = shape = (stack.mT if module.is_transposed else stack).shape
            blocks = (count, *scheme.scales_shape(n, k))
            if scheme.is_fp4:
                values = inventory.claim(f"{name}_blocks", ["U8"], (count, n, k // 32, 16))
                scales = inventory.claim(f"{name}_scales", ["U8"], blocks)
            else:
                values = inventory.claim(name, ["F8_E4M3"], shape)
                shapes = [(count, 1, 1), (count,)] if form.one_scale else [blocks]
                role = "scale" if inventory.peek(f"{name}_scale") else "scale_inv"
                scales = inventory.claim(f"{name}_{role}", FLOATS, *shapes)
            self._stored.append((values, scales))
            self.size += stack.numel()

    def read(self, module: Any, device: torch.device, dtype: torch.dtype) -> PackedExperts:
        weights = []
        for values, scales in self._stored:
            read = self._read_fp4 if self._form.scheme.is_fp4 else self._read_fp8
            packed, factors = read(values.read(), scales.read().to(device, copy=True), scales)
            weights.append(
                PackedWeight(self._form.scheme, packed, factors, None, None, None, dtype)
            )
        return PackedExperts(module, *weights)

    def _read_fp4(self, blocks: torch.Tensor, scales: torch.Tensor, stored: Any) -> Any:
        """Expert by expert, so that it needs next to no more memory."""
        require_finite(layout.fp4_scales(self._form.scheme, scales.amax()), stored)
        packed = blocks.flatten(2).to(scales.device, copy=True)
        for expert in packed:
            expert.copy_(layout.pack(split_nibbles(expert), 4).view(torch.uint8))
        return packed.view(torch.int32), scales

    def _read_fp8(self, values: torch.Tensor, scales: torch.Tensor, stored: Any) -> Any:
        require_finite(scales, stored)
        if self._form.one_scale:
            scales = scales.reshape(-1, 1, 1).expand(-1, values.shape[1], 1)
        return values.to(scales.device, copy=True), scales.float().contiguous()


def names_of(experts: Any) -> list[str]:
    return ["gate_up_proj" if experts.has_gate else "up_proj", "down_proj"]
