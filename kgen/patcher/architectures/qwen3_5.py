"""The dense Qwen3.5 and Qwen3.6, with a gated delta net in three layers of four."""

from ..decoder import Decoder
from ..ffn.dense import GatedMlp
from ..hybrid import HybridLayer
from ..mixers.attention import Attention
from ..mixers.delta_net import GatedDeltaNet
from ..norm import RMSNorm

MODULE = "transformers.models.qwen3_5.modeling_qwen3_5"
PARTS = {
    "Qwen3_5RMSNorm": RMSNorm(weight_offset=1, rounds_last=True, eps_name="eps"),
    "Qwen3_5Attention": Attention(
        qk_norm="head", partial_rope="Qwen3_5TextRotaryEmbedding", output_gate=True
    ),
    "Qwen3_5GatedDeltaNet": GatedDeltaNet(),
    "Qwen3_5MLP": GatedMlp(),
    "Qwen3_5DecoderLayer": HybridLayer(),
    "Qwen3_5ForCausalLM": Decoder(position_axes=3),
    "Qwen3_5ForConditionalGeneration": Decoder("model.language_model", position_axes=3),
}
