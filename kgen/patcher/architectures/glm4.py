"""GLM-4, whose RoPE turns neighbouring pairs in a part of each head."""

from ..decoder import Decoder
from ..ffn.dense import GatedMlp
from ..layer import Branch, Layer
from ..mixers.attention import Attention
from ..norm import RMSNorm

MODULE = "transformers.models.glm4.modeling_glm4"
PARTS = {
    "Glm4RMSNorm": RMSNorm(),
    "Glm4Attention": Attention(rope="pairs", partial_rope="Glm4RotaryEmbedding"),
    "Glm4MLP": GatedMlp(gate_up=("gate_up_proj",), activation="activation_fn"),
    "Glm4DecoderLayer": Layer(
        Branch("self_attn", before="input_layernorm", after="post_self_attn_layernorm"),
        Branch("mlp", before="post_attention_layernorm", after="post_mlp_layernorm"),
    ),
    "Glm4ForCausalLM": Decoder(),
}
