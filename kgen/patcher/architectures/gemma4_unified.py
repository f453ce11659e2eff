"""The Gemma 4 that has no encoders for its images and its audio."""

from ..ffn.dense import GatedMlp
from ..gemma4.attention import GemmaAttention
from ..gemma4.decoder import GemmaDecoder
from ..gemma4.layer import GemmaLayer
from ..norm import RMSNorm

MODULE = "transformers.models.gemma4_unified.modeling_gemma4_unified"
PARTS = {
    "Gemma4UnifiedRMSNorm": RMSNorm(rounds_last=True),
    "Gemma4UnifiedTextAttention": GemmaAttention(),
    "Gemma4UnifiedTextMLP": GatedMlp(),
    "Gemma4UnifiedTextDecoderLayer": GemmaLayer(),
    "Gemma4UnifiedForCausalLM": GemmaDecoder(),
    "Gemma4UnifiedForConditionalGeneration": GemmaDecoder("model.language_model"),
}
