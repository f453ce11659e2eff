"""DeepSeek-V3, R1 and Kimi K2, with latent attention."""

from ..decoder import Decoder
from ..ffn.dense import GatedMlp
from ..ffn.experts import Experts
from ..ffn.routed import RoutedMixture
from ..ffn.router import TopKRouter
from ..layer import Layer
from ..mixers.latent_attention import LatentAttention
from ..norm import RMSNorm

MODULE = "transformers.models.deepseek_v3.modeling_deepseek_v3"
PARTS = {
    "DeepseekV3RMSNorm": RMSNorm(),
    "DeepseekV3Attention": LatentAttention(),
    "DeepseekV3MLP": GatedMlp(),
    "DeepseekV3TopkRouter": TopKRouter(),
    "DeepseekV3Experts": Experts(),
    "DeepseekV3MoE": RoutedMixture(),
    "DeepseekV3DecoderLayer": Layer(),
    "DeepseekV3ForCausalLM": Decoder(),
}
