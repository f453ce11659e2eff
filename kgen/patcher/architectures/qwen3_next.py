"""Qwen3-Next, a mixture with a gated delta net in three layers of four."""

from ..decoder import Decoder
from ..ffn.dense import GatedMlp
from ..ffn.experts import Experts, Mixture, Router
from ..hybrid import HybridLayer
from ..mixers.attention import Attention
from ..mixers.delta_net import GatedDeltaNet
from ..norm import RMSNorm

MODULE = "transformers.models.qwen3_next.modeling_qwen3_next"
PARTS = {
    "Qwen3NextRMSNorm": RMSNorm(weight_offset=1, rounds_last=True, eps_name="eps"),
    "Qwen3NextAttention": Attention(
        qk_norm="head", partial_rope="Qwen3NextRotaryEmbedding", output_gate=True
    ),
    "Qwen3NextGatedDeltaNet": GatedDeltaNet("interleaved"),
    "Qwen3NextMLP": GatedMlp(),
    "Qwen3NextTopKRouter": Router(),
    "Qwen3NextExperts": Experts(),
    "Qwen3NextSparseMoeBlock": Mixture(shared=True),
    "Qwen3NextDecoderLayer": HybridLayer(),
    "Qwen3NextForCausalLM": Decoder(),
}
