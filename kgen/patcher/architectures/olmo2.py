"""OLMo 2, whose norms follow their branches."""

from ..decoder import Decoder
from ..ffn.dense import GatedMlp
from ..layer import Branch, Layer
from ..mixers.attention import Attention
from ..norm import RMSNorm

MODULE = "transformers.models.olmo2.modeling_olmo2"
PARTS = {
    "Olmo2RMSNorm": RMSNorm(rounds_last=True),
    "Olmo2Attention": Attention(qk_norm="all"),
    "Olmo2MLP": GatedMlp(),
    "Olmo2DecoderLayer": Layer(
        Branch("self_attn", after="post_attention_layernorm"),
        Branch("mlp", after="post_feedforward_layernorm"),
    ),
    "Olmo2ForCausalLM": Decoder(),
}
