"""Ministral 3, which scales its queries by their positions."""

import sys
from typing import Any

from ..decoder import Decoder
from ..ffn.dense import GatedMlp
from ..layer import Layer
from ..mixers.attention import Attention
from ..norm import RMSNorm

MODULE = "transformers.models.ministral3.modeling_ministral3"


def query_scales(attention: Any, position_ids: Any) -> Any:
    rope = attention.config.rope_parameters
    beta, length = rope.get("llama_4_scaling_beta"), rope.get("original_max_position_embeddings")
    return sys.modules[MODULE].get_llama_4_attn_scale(position_ids, beta, length)


PARTS = {
    "Ministral3RMSNorm": RMSNorm(),
    "Ministral3Attention": Attention(windows="all", query_scales=query_scales),
    "Ministral3MLP": GatedMlp(),
    "Ministral3DecoderLayer": Layer(),
    "Ministral3ForCausalLM": Decoder(),
}
