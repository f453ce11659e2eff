"""Granite 4, with Mamba-2 in most layers and perhaps experts beside its MLP."""

from typing import Any

import torch

from ..decoder import Decoder, Scaling
from ..ffn import FeedForward
from ..ffn.dense import GatedMlp
from ..ffn.experts import Experts
from ..ffn.routed import RoutedMixture
from ..ffn.router import TopKRouter
from ..hybrid import HybridLayer
from ..kernels import Launch
from ..layer import Branch, normalized, weight_of
from ..mixers.attention import Attention
from ..mixers.mamba import Mamba2
from ..norm import RMSNorm
from ..parts import Binder


class GraniteLayer(HybridLayer):
    """Where it has experts, its MLP is their shared one."""

    def bind(self, binder: Binder) -> None:
        self._mixture: Any = None
        super().bind(binder)
        binder.claim("residual_multiplier", "has_experts")

    def bind_branch(self, binder: Binder, branch: Branch, kind: Any) -> Any:
        if kind is not FeedForward or not binder.module.has_experts:
            return super().bind_branch(binder, branch, kind)
        self._mixture = super().bind_branch(binder, branch._replace(body="block_sparse_moe"), kind)
        return super().bind_branch(binder, branch._replace(before=None), kind)

    def add_ffn(self, launch: Launch, layer: Any, x: torch.Tensor, residual: Any) -> Any:
        if self._mixture is None:
            return super().add_ffn(launch, layer, x, residual)
        block, norm = layer._modules["block_sparse_moe"], weight_of(layer, self.ffn_branch.before)
        routed = self._mixture.route(launch, block, x, norm)
        residual = self.ffn.forward(launch, layer._modules["shared_mlp"], routed[0], None, residual)
        return self._mixture.mix(launch, block, routed, residual)

    def ffn_unfused(self, layer: Any, x: torch.Tensor) -> Any:
        x = normalized(layer, self.ffn_branch.before, x)
        return layer.shared_mlp(x) + (layer.block_sparse_moe(x) if self._mixture else 0)

    def idle_bytes(self, layer: Any, tokens: int) -> float:
        return self._mixture.idle_bytes(layer.block_sparse_moe, tokens) if self._mixture else 0.0


def has_rope(attention: Any) -> bool:
    return bool(attention.config.position_embedding_type == "rope")


def scaling(model: Any) -> Scaling:
    return Scaling(model.model.embedding_multiplier, divisor=model.config.logits_scaling)


MODULE = "transformers.models.granitemoehybrid.modeling_granitemoehybrid"
PARTS = {
    "GraniteMoeHybridRMSNorm": RMSNorm(),
    "GraniteMoeHybridAttention": Attention(is_positioned=has_rope),
    "GraniteMoeHybridMambaLayer": Mamba2(),
    "GraniteMoeHybridMLP": GatedMlp(("input_linear",), "activation", down="output_linear"),
    "GraniteMoeHybridTopKRouter": TopKRouter("softmax", choice_bias="", round_logits=True),
    "GraniteMoeHybridExperts": Experts(),
    "GraniteMoeHybridMoE": RoutedMixture("router", shared=None),
    "GraniteMoeHybridDecoderLayer": GraniteLayer(
        ffn_branch=Branch("shared_mlp", before="post_attention_layernorm"),
        multiplier="residual_multiplier",
        recurrent="mamba",
    ),
    "GraniteMoeHybridForCausalLM": Decoder(scaling=scaling),
}
