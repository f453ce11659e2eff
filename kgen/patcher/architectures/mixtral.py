"""Mixtral."""

from ..decoder import Decoder
from ..ffn.experts import Experts, Mixture, Router
from ..layer import Layer
from ..mixers.attention import Attention
from ..norm import RMSNorm

MODULE = "transformers.models.mixtral.modeling_mixtral"
PARTS = {
    "MixtralRMSNorm": RMSNorm(),
    "MixtralAttention": Attention(windows="all"),
    "MixtralDecoderLayer": Layer(),
    "MixtralForCausalLM": Decoder(),
    "MixtralTopKRouter": Router(),
    "MixtralExperts": Experts(),
    "MixtralSparseMoeBlock": Mixture(),
}
