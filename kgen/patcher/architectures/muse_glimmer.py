"""Muse Glimmer, whose attention has a gate and a norm without weights."""

from typing import Any

import torch

from ..decoder import Decoder, Scaling
from ..errors import UnsupportedError
from ..ffn.dense import GatedMlp
from ..kernels import Launch
from ..layer import Branch, Layer
from ..linear.projection import Projection
from ..mixers.windowed_attention import WindowedAttention
from ..norm import RMSNorm
from ..parts import Binder


class MuseAttention(WindowedAttention):
    def bind_step(self, binder: Binder, norm: RMSNorm | None, alpha: float | None) -> None:
        self._qkv, head_dim = Projection(binder, *self.qkv, norm=norm), binder.module.head_dim
        self._o, (queries, keys, *_) = Projection(binder, self.out, alpha=alpha), self._qkv.widths
        if [*self._qkv.widths, self._o.k] != [queries, keys, keys, queries, queries]:
            raise UnsupportedError("its projections do not fit together in size")
        entry = self.describe(binder, self._qkv.k, queries // head_dim, keys // head_dim)
        entry |= {"qk_norm": "head", "eps": binder["qk_norm"].bind(RMSNorm, False).eps}
        self.widths, self.norms = self._qkv.widths, self.qk_norms
        self._rope = binder.kernel("rope", "RoPE on many tokens", **entry, weightless_norm=True)
        entry |= dict.fromkeys(("weightless_norm", "append", "output_gate", "gates_last"), True)
        self.step = binder.kernel(
            "decode_attention", "a decode step", True, **entry, early_loads=True
        )
        binder.claim("head_dim", "scaling", "layer_idx", "qk_scale_factor")

    def heads(self, qkv: torch.Tensor) -> Any:
        return [each.unflatten(2, (-1, self.head_dim)) for each in qkv.split(self.widths, 2)[:3]]

    def gated(self, y: torch.Tensor, qkv: Any) -> torch.Tensor:
        return y * torch.sigmoid(qkv[..., -self.widths[3] :].unflatten(2, (-1, self.head_dim)))

    def prepared(self, launch: Launch, module: Any, heads: Any, *cos_sin: Any) -> Any:
        """Without positions it turns by no angle, for the norm's sake."""
        if not cos_sin:
            ones = heads[0].new_ones(*heads[0].shape[:2], self.head_dim // 2)
            cos_sin = (ones, ones * 0)
        return *launch(self._rope, *heads[:2], *cos_sin), heads[2]

    def cached(self, module: Any, heads: Any, cache: Any, keywords: dict[str, Any]) -> Any:
        return super().cached(
            module, (heads[0] * module.qk_scale_factor, *heads[1:]), cache, keywords
        )

    def weights(self, module: Any) -> list[torch.Tensor]:
        return []

    def scoring(self, module: Any) -> list[Any]:
        return [module.scaling * module.qk_scale_factor]


class MuseDecoder(Decoder):
    def bind(self, binder: Binder) -> None:
        super().bind(binder)
        binder[f"{self.backbone}.embed_tokens.embed_norm"].claim(is_called=True)


def has_rope(attention: Any) -> bool:
    return bool(attention.config.layer_rope_theta[attention.layer_idx])


def scaling(model: Any) -> Scaling:
    config = model.config.text_config
    return Scaling(divisor=1 / config.output_multiplier, cap=config.final_logit_softcapping)


MODULE = "transformers.models.muse_glimmer.modeling_muse_glimmer"
PARTS = {
    "MuseGlimmerRMSNorm": RMSNorm(rounds_last=True),
    "MuseGlimmerTextCenteredRMSNorm": RMSNorm(weight_offset=1, rounds_last=True),
    "MuseGlimmerTextAttention": MuseAttention(
        ("q_proj", "k_proj", "v_proj", "gate_proj"),
        windows="layer_types",
        output_gate=True,
        qk_norms=("qk_norm", "qk_norm"),
        is_positioned=has_rope,
    ),
    "MuseGlimmerTextMLP": GatedMlp(),
    "MuseGlimmerTextDecoderLayer": Layer(
        Branch("self_attn", before="input_layernorm", after="post_attention_layernorm"),
        Branch("mlp", before="pre_feedforward_layernorm", after="post_feedforward_layernorm"),
    ),
    "MuseGlimmerForConditionalGeneration": MuseDecoder("model.language_model", scaling=scaling),
}
