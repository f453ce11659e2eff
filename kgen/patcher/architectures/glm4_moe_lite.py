"""GLM-4.7-Flash, with latent attention."""

from ..decoder import Decoder
from ..ffn.dense import GatedMlp
from ..ffn.experts import Experts
from ..ffn.routed import RoutedMixture
from ..ffn.router import TopKRouter
from ..layer import Layer
from ..mixers.latent_attention import LatentAttention
from ..norm import RMSNorm

MODULE = "transformers.models.glm4_moe_lite.modeling_glm4_moe_lite"
PARTS = {
    "Glm4MoeLiteRMSNorm": RMSNorm(),
    "Glm4MoeLiteAttention": LatentAttention(),
    "Glm4MoeLiteMLP": GatedMlp(),
    "Glm4MoeLiteTopkRouter": TopKRouter(),
    "Glm4MoeLiteExperts": Experts(),
    "Glm4MoeLiteMoE": RoutedMixture(),
    "Glm4MoeLiteDecoderLayer": Layer(),
    "Glm4MoeLiteForCausalLM": Decoder(),
}
