"""Gemma 3, with and without its vision tower."""

from ..decoder import Decoder, Scaling
from ..ffn.dense import GatedMlp
from ..layer import Branch, Layer
from ..mixers.attention import Attention
from ..norm import RMSNorm

MODULE = "transformers.models.gemma3.modeling_gemma3"
PARTS = {
    "Gemma3RMSNorm": RMSNorm(weight_offset=1, rounds_last=True, eps_name="eps"),
    "Gemma3Attention": Attention(qk_norm="head", rope_by_layer_type=True, windows="layer_types"),
    "Gemma3MLP": GatedMlp(),
    "Gemma3DecoderLayer": Layer(
        Branch("self_attn", before="input_layernorm", after="post_attention_layernorm"),
        Branch("mlp", before="pre_feedforward_layernorm", after="post_feedforward_layernorm"),
    ),
    "Gemma3ForCausalLM": Decoder(
        scaling=lambda model: Scaling(cap=model.config.final_logit_softcapping)
    ),
    "Gemma3ForConditionalGeneration": Decoder("model.language_model"),
}
