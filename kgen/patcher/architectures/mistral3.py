"""Mistral 3, whose language model is a Mistral, a Ministral 3 or a Mistral 4."""

from ..decoder import Decoder

MODULE = "transformers.models.mistral3.modeling_mistral3"
PARTS = {
    "Mistral3ForConditionalGeneration": Decoder("model.language_model"),
}
