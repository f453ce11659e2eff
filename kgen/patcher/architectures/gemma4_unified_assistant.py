"""The assistants that draft for the unified Gemma 4."""

from ..gemma4.assistant import AssistantDecoder

MODULE = "transformers.models.gemma4_unified_assistant.modeling_gemma4_unified_assistant"
PARTS = {"Gemma4UnifiedAssistantForCausalLM": AssistantDecoder()}
