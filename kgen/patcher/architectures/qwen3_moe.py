"""Qwen3-MoE."""

from ..decoder import Decoder
from ..ffn.dense import GatedMlp
from ..ffn.experts import Experts, Mixture, Router
from ..layer import Layer
from ..mixers.attention import Attention
from ..norm import RMSNorm

MODULE = "transformers.models.qwen3_moe.modeling_qwen3_moe"
PARTS = {
    "Qwen3MoeRMSNorm": RMSNorm(),
    "Qwen3MoeAttention": Attention(qk_norm="head", windows="all"),
    "Qwen3MoeMLP": GatedMlp(),
    "Qwen3MoeDecoderLayer": Layer(),
    "Qwen3MoeForCausalLM": Decoder(),
    "Qwen3MoeTopKRouter": Router(),
    "Qwen3MoeExperts": Experts(),
    "Qwen3MoeSparseMoeBlock": Mixture(),
}
