"""Granite, which scales its embedding, its branches and its logits."""

from typing import Any

from ..decoder import Decoder, Scaling
from ..ffn.dense import GatedMlp
from ..layer import Layer
from ..mixers.attention import Attention
from ..norm import RMSNorm

MODULE = "transformers.models.granite.modeling_granite"


def scaling(model: Any) -> Scaling:
    return Scaling(model.model.embedding_multiplier, divisor=model.config.logits_scaling)


PARTS = {
    "GraniteRMSNorm": RMSNorm(),
    "GraniteAttention": Attention(),
    "GraniteMLP": GatedMlp(),
    "GraniteDecoderLayer": Layer(multiplier="residual_multiplier"),
    "GraniteForCausalLM": Decoder(scaling=scaling),
}
