"""Phi-3, which stores the projections of one input as one."""

from ..decoder import Decoder
from ..ffn.dense import GatedMlp
from ..layer import Branch, Layer
from ..mixers.attention import Attention
from ..norm import RMSNorm

MODULE = "transformers.models.phi3.modeling_phi3"
PARTS = {
    "Phi3RMSNorm": RMSNorm(),
    "Phi3Attention": Attention(
        qkv=("qkv_proj",), partial_rope="Phi3RotaryEmbedding", windows="all"
    ),
    "Phi3MLP": GatedMlp(gate_up=("gate_up_proj",), activation="activation_fn"),
    "Phi3DecoderLayer": Layer(
        Branch("self_attn", before="input_layernorm", dropout="resid_attn_dropout"),
        Branch("mlp", before="post_attention_layernorm", dropout="resid_mlp_dropout"),
    ),
    "Phi3ForCausalLM": Decoder(restarts_after="original_max_position_embeddings"),
}
