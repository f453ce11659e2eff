"""Ministral, in which some layers have a sliding window."""

from ..decoder import Decoder
from ..ffn.dense import GatedMlp
from ..layer import Layer
from ..mixers.attention import Attention
from ..norm import RMSNorm

MODULE = "transformers.models.ministral.modeling_ministral"
PARTS = {
    "MinistralRMSNorm": RMSNorm(),
    "MinistralAttention": Attention(windows="layer_types"),
    "MinistralMLP": GatedMlp(),
    "MinistralDecoderLayer": Layer(),
    "MinistralForCausalLM": Decoder(),
}
