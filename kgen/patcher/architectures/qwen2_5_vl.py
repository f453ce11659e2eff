"""Qwen2.5-VL, whose positions have a time, a height and a width."""

from ..decoder import Decoder
from ..ffn.dense import GatedMlp
from ..layer import Layer
from ..mixers.attention import Attention
from ..norm import RMSNorm

MODULE = "transformers.models.qwen2_5_vl.modeling_qwen2_5_vl"
PARTS = {
    "Qwen2_5_VLRMSNorm": RMSNorm(),
    "Qwen2_5_VLAttention": Attention(windows="layer_types"),
    "Qwen2_5_VLDecoderLayer": Layer(),
    "Qwen2_5_VLForConditionalGeneration": Decoder("model.language_model", position_axes=3),
    "Qwen2MLP": GatedMlp(),
}
