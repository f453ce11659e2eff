"""The assistants that draft for Gemma 4."""

from ..gemma4.assistant import AssistantDecoder

MODULE = "transformers.models.gemma4_assistant.modeling_gemma4_assistant"
PARTS = {"Gemma4AssistantForCausalLM": AssistantDecoder()}
