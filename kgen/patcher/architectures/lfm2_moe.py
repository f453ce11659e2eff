"""The mixtures of LFM2, with a gated short convolution in most layers."""

from ..decoder import Decoder
from ..ffn.dense import GatedMlp
from ..ffn.experts import Experts
from ..ffn.routed import RoutedMixture
from ..ffn.router import TopKRouter
from ..hybrid import HybridLayer
from ..layer import Branch
from ..mixers.attention import Attention
from ..mixers.short_conv import ShortConv
from ..norm import RMSNorm

MODULE = "transformers.models.lfm2_moe.modeling_lfm2_moe"
PARTS = {
    "Lfm2MoeRMSNorm": RMSNorm(),
    "Lfm2MoeAttention": Attention(
        qk_norm="head", qk_norms=("q_layernorm", "k_layernorm"), out="out_proj"
    ),
    "Lfm2MoeShortConv": ShortConv(),
    "Lfm2MoeMLP": GatedMlp(("w1", "w3"), activation=None, down="w2"),
    "Lfm2MoeTopKRouter": TopKRouter(choice_bias="expert_bias", round_logits=True, floor=1e-6),
    "Lfm2MoeExperts": Experts(),
    "Lfm2MoeSparseMoeBlock": RoutedMixture(shared=None),
    "Lfm2MoeDecoderLayer": HybridLayer(
        Branch("self_attn", before="operator_norm"),
        Branch("feed_forward", before="ffn_norm"),
        recurrent="conv",
    ),
    "Lfm2MoeForCausalLM": Decoder(final_norm="embedding_norm"),
}
