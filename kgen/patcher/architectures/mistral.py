"""Mistral."""

from ..decoder import Decoder
from ..ffn.dense import GatedMlp
from ..layer import Layer
from ..mixers.attention import Attention
from ..norm import RMSNorm

MODULE = "transformers.models.mistral.modeling_mistral"
PARTS = {
    "MistralRMSNorm": RMSNorm(),
    "MistralAttention": Attention(windows="all"),
    "MistralMLP": GatedMlp(),
    "MistralDecoderLayer": Layer(),
    "MistralForCausalLM": Decoder(),
}
