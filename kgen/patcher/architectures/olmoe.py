"""OLMoE."""

from typing import Any

from ..decoder import Decoder
from ..ffn.experts import Experts, Mixture, Router
from ..layer import Layer
from ..mixers.attention import Attention
from ..norm import RMSNorm

MODULE = "transformers.models.olmoe.modeling_olmoe"


class UnclippedAttention(Attention):
    def fallback_reason(self, module: Any) -> str | None:
        return None if module.config.clip_qkv is None else "it clips its queries, keys and values"


PARTS = {
    "OlmoeRMSNorm": RMSNorm(),
    "OlmoeAttention": UnclippedAttention(qk_norm="all"),
    "OlmoeDecoderLayer": Layer(),
    "OlmoeForCausalLM": Decoder(),
    "OlmoeTopKRouter": Router(),
    "OlmoeExperts": Experts(),
    "OlmoeSparseMoeBlock": Mixture(),
}
