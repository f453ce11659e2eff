"""The mixtures of Qwen3.5 and Qwen3.6, with a gated delta net in three layers of four."""

from ..decoder import Decoder
from ..ffn.dense import GatedMlp
from ..ffn.experts import Experts, Mixture, Router
from ..hybrid import HybridLayer
from ..mixers.attention import Attention
from ..mixers.delta_net import GatedDeltaNet
from ..norm import RMSNorm

MODULE = "transformers.models.qwen3_5_moe.modeling_qwen3_5_moe"
PARTS = {
    "Qwen3_5MoeRMSNorm": RMSNorm(weight_offset=1, rounds_last=True, eps_name="eps"),
    "Qwen3_5MoeAttention": Attention(
        qk_norm="head", partial_rope="Qwen3_5MoeTextRotaryEmbedding", output_gate=True
    ),
    "Qwen3_5MoeGatedDeltaNet": GatedDeltaNet(),
    "Qwen3_5MoeMLP": GatedMlp(),
    "Qwen3_5MoeTopKRouter": Router(),
    "Qwen3_5MoeExperts": Experts(),
    "Qwen3_5MoeSparseMoeBlock": Mixture(shared=True),
    "Qwen3_5MoeDecoderLayer": HybridLayer(),
    "Qwen3_5MoeForCausalLM": Decoder(position_axes=3),
    "Qwen3_5MoeForConditionalGeneration": Decoder("model.language_model", position_axes=3),
}
