"""GLM-4.5, 4.6 and 4.7."""

from typing import Any

from ..decoder import Decoder
from ..ffn.dense import GatedMlp
from ..ffn.experts import Experts
from ..ffn.routed import RoutedMixture
from ..ffn.router import TopKRouter
from ..layer import Layer
from ..mixers.attention import Attention
from ..norm import RMSNorm
from ..parts import Binder


class GlmAttention(Attention):
    def bind_rope(self, binder: Binder, hidden: int, heads: int, kv_heads: int) -> dict[str, Any]:
        self.qk_norm = "head" if binder.module.use_qk_norm else None
        return super().bind_rope(binder, hidden, heads, kv_heads)


MODULE = "transformers.models.glm4_moe.modeling_glm4_moe"
PARTS = {
    "Glm4MoeRMSNorm": RMSNorm(),
    "Glm4MoeAttention": GlmAttention(partial_rope="Glm4MoeRotaryEmbedding"),
    "Glm4MoeMLP": GatedMlp(),
    "Glm4MoeTopkRouter": TopKRouter(),
    "Glm4MoeExperts": Experts(),
    "Glm4MoeMoE": RoutedMixture(),
    "Glm4MoeDecoderLayer": Layer(),
    "Glm4MoeForCausalLM": Decoder(),
}
