"""Gemma 4: dense, with experts, and the small ones with shared caches."""

from ..ffn.dense import GatedMlp
from ..ffn.experts import Experts
from ..gemma4.attention import GemmaAttention
from ..gemma4.decoder import GemmaDecoder
from ..gemma4.layer import GemmaLayer
from ..gemma4.router import GemmaRouter
from ..norm import RMSNorm

MODULE = "transformers.models.gemma4.modeling_gemma4"
PARTS = {
    "Gemma4RMSNorm": RMSNorm(rounds_last=True),
    "Gemma4TextAttention": GemmaAttention(),
    "Gemma4TextMLP": GatedMlp(),
    "Gemma4TextRouter": GemmaRouter(),
    "Gemma4TextExperts": Experts(),
    "Gemma4TextDecoderLayer": GemmaLayer(),
    "Gemma4ForCausalLM": GemmaDecoder(),
    "Gemma4ForConditionalGeneration": GemmaDecoder("model.language_model"),
}
