"""Qwen3."""

from ..decoder import Decoder
from ..ffn.dense import GatedMlp
from ..layer import Layer
from ..mixers.attention import Attention
from ..norm import RMSNorm

MODULE = "transformers.models.qwen3.modeling_qwen3"
PARTS = {
    "Qwen3RMSNorm": RMSNorm(),
    "Qwen3Attention": Attention(qk_norm="head", windows="layer_types"),
    "Qwen3MLP": GatedMlp(),
    "Qwen3DecoderLayer": Layer(),
    "Qwen3ForCausalLM": Decoder(),
}
