"""LFM2, with a gated short convolution in most layers."""

from ..decoder import Decoder
from ..ffn.dense import GatedMlp
from ..hybrid import HybridLayer
from ..layer import Branch
from ..mixers.attention import Attention
from ..mixers.short_conv import ShortConv
from ..norm import RMSNorm

MODULE = "transformers.models.lfm2.modeling_lfm2"
PARTS = {
    "Lfm2RMSNorm": RMSNorm(),
    "Lfm2Attention": Attention(
        qk_norm="head", qk_norms=("q_layernorm", "k_layernorm"), out="out_proj"
    ),
    "Lfm2ShortConv": ShortConv(),
    "Lfm2MLP": GatedMlp(("w1", "w3"), activation=None, down="w2"),
    "Lfm2DecoderLayer": HybridLayer(
        Branch("self_attn", before="operator_norm"),
        Branch("feed_forward", before="ffn_norm"),
        recurrent="conv",
    ),
    "Lfm2ForCausalLM": Decoder(final_norm="embedding_norm"),
}
