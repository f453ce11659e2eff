"""Seed-OSS, which drops within its attention and its MLP while it trains."""

from ..decoder import Decoder
from ..ffn.dense import GatedMlp
from ..layer import Layer
from ..mixers.attention import Attention
from ..norm import RMSNorm

MODULE = "transformers.models.seed_oss.modeling_seed_oss"
PARTS = {
    "SeedOssRMSNorm": RMSNorm(),
    "SeedOssAttention": Attention(dropouts=["residual_dropout"]),
    "SeedOssMLP": GatedMlp(dropouts=["residual_dropout"]),
    "SeedOssDecoderLayer": Layer(),
    "SeedOssForCausalLM": Decoder(),
}
