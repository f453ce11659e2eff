"""SmolLM3, in which some layers have no RoPE."""

from ..decoder import Decoder
from ..ffn.dense import GatedMlp
from ..layer import Layer
from ..mixers.attention import Attention
from ..norm import RMSNorm

MODULE = "transformers.models.smollm3.modeling_smollm3"
PARTS = {
    "SmolLM3RMSNorm": RMSNorm(),
    "SmolLM3Attention": Attention(windows="layer_types"),
    "SmolLM3MLP": GatedMlp(),
    "SmolLM3DecoderLayer": Layer(),
    "SmolLM3ForCausalLM": Decoder(),
}
