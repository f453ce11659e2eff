"""MiniMax-M2."""

from ..decoder import Decoder
from ..ffn.experts import Experts
from ..ffn.routed import RoutedMixture
from ..ffn.router import TopKRouter
from ..layer import Layer
from ..mixers.attention import Attention
from ..norm import RMSNorm

MODULE = "transformers.models.minimax_m2.modeling_minimax_m2"
PARTS = {
    "MiniMaxM2RMSNorm": RMSNorm(),
    "MiniMaxM2Attention": Attention(qk_norm="all", partial_rope="MiniMaxM2RotaryEmbedding"),
    "MiniMaxM2TopKRouter": TopKRouter(choice_bias="e_score_correction_bias", round_logits=True),
    "MiniMaxM2Experts": Experts(),
    "MiniMaxM2SparseMoeBlock": RoutedMixture(shared=None),
    "MiniMaxM2DecoderLayer": Layer(),
    "MiniMaxM2ForCausalLM": Decoder(),
}
