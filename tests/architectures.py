"""The built-in architectures, by the model_type of a model that generates text from text."""

from current_models import CONFIGS

from kgen.patcher.decoder import Decoder
from kgen.patcher.ffn.experts import Mixture
from kgen.patcher.hf.context import Context
from kgen.patcher.parts import table_of
from kgen.runtime import features
from kgen.runtime.sources import JustInTime

_WITH_TEXT_MODELS = ("gemma3", "qwen3_5", "qwen3_5_moe")
PARTS = {
    name + "_text" * (name in _WITH_TEXT_MODELS): list(file.PARTS.values())
    for name, file in features.described(None).items()
}
# These have tests of their own.
CURRENT = {name.split()[0].removesuffix("_text") for name in CONFIGS}
HYBRID = ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"]
CAUSAL = [
    name
    for name, parts in PARTS.items()
    if name not in (*HYBRID, *CURRENT) and not name.endswith("_assistant")
    if any(isinstance(part, Decoder) and part.is_text_only for part in parts)
]
SPARSE = [name for name in CAUSAL if any(isinstance(part, Mixture) for part in PARTS[name])]
DENSE = [name for name in CAUSAL if name not in SPARSE]
MULTIMODAL = ["gemma3", "mistral3", "qwen2_5_vl", "qwen3_vl"]


def context():
    return Context(JustInTime(), table_of(features.everything(None)))
