"""Qwen2-MoE, which has a shared expert."""

from ..decoder import Decoder
from ..ffn.dense import GatedMlp
from ..ffn.experts import Experts, Mixture, Router
from ..layer import Layer
from ..mixers.attention import Attention
from ..norm import RMSNorm

MODULE = "transformers.models.qwen2_moe.modeling_qwen2_moe"
PARTS = {
    "Qwen2MoeRMSNorm": RMSNorm(),
    "Qwen2MoeAttention": Attention(windows="layer_types", names_window=False),
    "Qwen2MoeMLP": GatedMlp(),
    "Qwen2MoeDecoderLayer": Layer(),
    "Qwen2MoeForCausalLM": Decoder(),
    "Qwen2MoeTopKRouter": Router(),
    "Qwen2MoeExperts": Experts(),
    "Qwen2MoeSparseMoeBlock": Mixture(shared=True),
}
