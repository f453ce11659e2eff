"""OLMo 3, whose norms follow their branches, and whose layers have windows or YaRN."""

from ..decoder import Decoder
from ..ffn.dense import GatedMlp
from ..layer import Branch, Layer
from ..mixers.attention import Attention
from ..norm import RMSNorm

MODULE = "transformers.models.olmo3.modeling_olmo3"
PARTS = {
    "Olmo3RMSNorm": RMSNorm(rounds_last=True),
    "Olmo3Attention": Attention(qk_norm="all", rope_by_layer_type=True, windows="layer_types"),
    "Olmo3MLP": GatedMlp(),
    "Olmo3DecoderLayer": Layer(
        Branch("self_attn", after="post_attention_layernorm"),
        Branch("mlp", after="post_feedforward_layernorm"),
    ),
    "Olmo3ForCausalLM": Decoder(),
}
