"""gpt-oss, with sinks in its attention and clamped, biased experts."""

from typing import Any

from .. import probes
from ..decoder import Decoder
from ..ffn.experts import Experts
from ..ffn.routed import RoutedMixture
from ..ffn.router import TopKRouter
from ..layer import Layer
from ..mixers.windowed_attention import WindowedAttention
from ..norm import RMSNorm


class _WithScores(probes.Marker):
    def forward(self, hidden_states: Any) -> Any:
        return super().forward(hidden_states), None


class GptOssLayer(Layer):
    """Its feed-forward also returns the router's scores."""

    def ffn_unfused(self, layer: Any, x: Any) -> Any:
        return super().ffn_unfused(layer, x)[0]

    def stand_ins(self) -> dict[str, Any]:
        return {"mlp": _WithScores()}


MODULE = "transformers.models.gpt_oss.modeling_gpt_oss"
PARTS = {
    "GptOssRMSNorm": RMSNorm(rounds_last=True),
    "GptOssAttention": WindowedAttention(windows="layer_types", angle_copies=1, sinks=True),
    "GptOssTopKRouter": TopKRouter("softmax", choice_bias="", round_logits=True),
    "GptOssExperts": Experts(),
    "GptOssMLP": RoutedMixture("router", shared=None, returns_scores=True),
    "GptOssDecoderLayer": GptOssLayer(),
    "GptOssForCausalLM": Decoder(),
}
