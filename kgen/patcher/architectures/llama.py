"""Llama, and the models that share its classes, such as SmolLM2."""

from ..decoder import Decoder
from ..ffn.dense import GatedMlp
from ..layer import Layer
from ..mixers.attention import Attention
from ..norm import RMSNorm

MODULE = "transformers.models.llama.modeling_llama"
PARTS = {
    "LlamaRMSNorm": RMSNorm(),
    "LlamaAttention": Attention(),
    "LlamaMLP": GatedMlp(),
    "LlamaDecoderLayer": Layer(),
    "LlamaForCausalLM": Decoder(),
}
