"""Qwen3-VL, whose positions have a time, a height and a width."""

from ..decoder import Decoder
from ..ffn.dense import GatedMlp
from ..layer import Layer
from ..mixers.attention import Attention
from ..norm import RMSNorm

MODULE = "transformers.models.qwen3_vl.modeling_qwen3_vl"
PARTS = {
    "Qwen3VLTextRMSNorm": RMSNorm(),
    "Qwen3VLTextAttention": Attention(qk_norm="head"),
    "Qwen3VLTextMLP": GatedMlp(),
    "Qwen3VLTextDecoderLayer": Layer(),
    "Qwen3VLForConditionalGeneration": Decoder("model.language_model", position_axes=3),
}
