"""Qwen2 and Qwen2.5."""

from ..decoder import Decoder
from ..ffn.dense import GatedMlp
from ..layer import Layer
from ..mixers.attention import Attention
from ..norm import RMSNorm

MODULE = "transformers.models.qwen2.modeling_qwen2"
PARTS = {
    "Qwen2RMSNorm": RMSNorm(),
    "Qwen2Attention": Attention(windows="layer_types"),
    "Qwen2MLP": GatedMlp(),
    "Qwen2DecoderLayer": Layer(),
    "Qwen2ForCausalLM": Decoder(),
}
