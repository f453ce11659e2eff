"""Mistral 4, with latent attention whose queries are scaled by their positions."""

import sys
from typing import Any

from ..decoder import Decoder
from ..ffn.dense import GatedMlp
from ..ffn.experts import Experts
from ..ffn.routed import RoutedMixture
from ..ffn.router import TopKRouter
from ..layer import Layer
from ..mixers.latent_attention import LatentAttention
from ..norm import RMSNorm

MODULE = "transformers.models.mistral4.modeling_mistral4"


def query_scales(attention: Any, position_ids: Any) -> Any:
    rope = attention.config.rope_parameters
    beta, length = rope.get("llama_4_scaling_beta"), rope.get("original_max_position_embeddings")
    return sys.modules[MODULE].get_llama_4_attn_scale(position_ids, beta, length)


PARTS = {
    "Mistral4RMSNorm": RMSNorm(),
    "Mistral4Attention": LatentAttention(query_scales=query_scales),
    "Mistral4MLP": GatedMlp(),
    "Mistral4TopkRouter": TopKRouter("softmax", round_logits=True),
    "Mistral4Experts": Experts(),
    "Mistral4MoE": RoutedMixture(),
    "Mistral4DecoderLayer": Layer(),
    "Mistral4ForCausalLM": Decoder(),
}
