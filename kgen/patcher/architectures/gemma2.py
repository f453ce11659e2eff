"""Gemma 2, which caps its attention's scores and its logits."""

from ..decoder import Decoder, Scaling
from ..ffn.dense import GatedMlp
from ..layer import Branch, Layer
from ..mixers.attention import Attention
from ..norm import RMSNorm

MODULE = "transformers.models.gemma2.modeling_gemma2"
PARTS = {
    "Gemma2RMSNorm": RMSNorm(weight_offset=1, rounds_last=True, eps_name="eps"),
    "Gemma2Attention": Attention(windows="layer_types", soft_cap="attn_logit_softcapping"),
    "Gemma2MLP": GatedMlp(),
    "Gemma2DecoderLayer": Layer(
        Branch("self_attn", before="input_layernorm", after="post_attention_layernorm"),
        Branch("mlp", before="pre_feedforward_layernorm", after="post_feedforward_layernorm"),
    ),
    "Gemma2ForCausalLM": Decoder(
        scaling=lambda model: Scaling(cap=model.config.final_logit_softcapping)
    ),
}
