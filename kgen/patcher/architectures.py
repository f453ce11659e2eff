"""What kgen knows about each architecture, for `kgen init`, `patch` and the decode step."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, NamedTuple


class Norms(NamedTuple):
    """A decoder layer's norms, by their attributes. One after a branch comes before its add."""

    before_attention: str | None = "input_layernorm"
    after_attention: str | None = None
    before_mlp: str | None = "post_attention_layernorm"
    after_mlp: str | None = None


class Sparsity(NamedTuple):
    """How a config describes a mixture of experts."""

    width_key: str = "intermediate_size"  # of one expert
    shared: bool = False  # every token also takes one of shared_expert_intermediate_size
    dense_layers: bool = False  # it obeys mlp_only_layers and decoder_sparse_step
    renormalizes: bool = False  # always, whatever norm_topk_prob says


@dataclass(frozen=True)
class Architecture:
    """The defaults describe Llama."""

    class_prefix: str  # of its modules in transformers, as in LlamaRMSNorm
    defaults: Mapping[str, Any]  # what transformers assumes for a key that config.json leaves out
    gemma_style: bool = False  # its norms take 1 + weight, and its config says hidden_activation
    head_norms: bool = False  # on the queries and keys
    qkv_bias: bool = False  # whatever attention_bias says
    bias_keys: tuple[str, ...] = ()  # those of attention_bias, mlp_bias and qkv_bias that it obeys
    _: KW_ONLY
    norms: Norms = Norms()
    rounds_last: bool = False  # its norms round once, after the weight
    norms_span_heads: bool = False  # those on the queries and keys are over all heads at once
    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    gate_up: tuple[str, ...] = ("gate_proj", "up_proj")
    activation: str = "act_fn"
    o_bias: bool = True  # o_proj obeys attention_bias too
    dropouts: tuple[str, ...] = ()  # modules on a layer's branches
    rope: str = "halves"
    partial_rope: bool = False  # it obeys partial_rotary_factor
    rope_by_layer_type: bool = False
    position_axes: int = 1  # time, height and width are 3
    query_scales: str | None = None  # the function that gives a factor for each position
    # Which layers have config.sliding_window: none, "all", or those that "layer_types" names.
    windows: str | None = None
    caps_attention: bool = False  # with attn_logit_softcapping
    multipliers: bool = False  # on the embedding, the branches and the logits
    restarts_cache: bool = False  # as a text passes original_max_position_embeddings
    names_window: bool = True  # to the function that attends, and not only through the mask
    clips_qkv: bool = False  # it obeys clip_qkv, which no kernel does
    experts: Sparsity | None = None

    @property
    def package(self) -> str:
        return f"transformers.models.{self.class_prefix.replace('Moe', '_moe').lower()}."

    @property
    def eps_name(self) -> str:
        return "eps" if self.gemma_style else "variance_epsilon"

    @property
    def norm_parameters(self) -> dict[str, Any]:
        offset: dict[str, Any] = {"weight_offset": 1} if self.gemma_style else {}
        return offset if self.rounds_last else {**offset, "rounding": "llama"}

    @property
    def adds_then_normalizes(self) -> bool:
        """Whether nothing but the residual add stands between attention and the next norm."""
        return self.norms == Norms() and not (self.multipliers or self.dropouts)

    def after_the_head(self, config: Any) -> tuple[float, float | None]:
        """What a text model's logits are divided by, and their cap."""
        divisor = config.logits_scaling if self.multipliers else 1.0
        return divisor, config.final_logit_softcapping if self.gemma_style else None


def _defaults(vocabulary: int, hidden: int, intermediate: int, **others: Any) -> dict[str, Any]:
    sizes = {"vocab_size": vocabulary, "hidden_size": hidden, "intermediate_size": intermediate}
    return {**sizes, "num_attention_heads": 32, "rms_norm_eps": 1e-6, **others}


def _heads(queries: int, keys: int, **others: Any) -> dict[str, Any]:
    return {"num_attention_heads": queries, "num_key_value_heads": keys, **others}


def _experts(count: int, top_k: int, **others: Any) -> dict[str, Any]:
    return {"num_experts": count, "num_experts_per_tok": top_k, **others}


_ATTENTION, _BOTH = ("attention_bias",), ("attention_bias", "mlp_bias")
_MISTRAL = Architecture("Mistral", _defaults(32_000, 4096, 14_336, **_heads(32, 8)), windows="all")
_QWEN2 = Architecture(
    "Qwen2",
    _defaults(151_936, 4096, 22_016, **_heads(32, 32)),
    qkv_bias=True,
    windows="layer_types",
)
_GEMMA2 = Architecture(
    "Gemma2",
    _defaults(256_000, 2304, 9216, **_heads(8, 4, head_dim=256), final_logit_softcapping=30.0),
    gemma_style=True,
    bias_keys=_ATTENTION,
    norms=Norms(
        "input_layernorm",
        "post_attention_layernorm",
        "pre_feedforward_layernorm",
        "post_feedforward_layernorm",
    ),
    rounds_last=True,
    windows="layer_types",
    caps_attention=True,
)

# By `model_type`.
ARCHITECTURES = {
    "llama": Architecture("Llama", _defaults(32_000, 4096, 11_008), bias_keys=_BOTH),
    "mistral": _MISTRAL,
    "ministral3": replace(
        _MISTRAL,
        class_prefix="Ministral3",
        defaults=_defaults(131_072, 4096, 14_336, **_heads(32, 8, head_dim=128), rms_norm_eps=1e-5),
        query_scales="get_llama_4_attn_scale",
    ),
    "qwen2": _QWEN2,
    "qwen2_5_vl_text": replace(
        _QWEN2,
        class_prefix="Qwen2_5_VL",
        defaults=_defaults(152_064, 8192, 29_568, **_heads(64, 8), rms_norm_eps=1e-5),
        position_axes=3,
    ),
    "qwen3": Architecture(
        "Qwen3",
        _defaults(151_936, 4096, 22_016, **_heads(32, 32, head_dim=128)),
        head_norms=True,
        bias_keys=_ATTENTION,
        windows="layer_types",
    ),
    "gemma2": _GEMMA2,
    "gemma3_text": replace(
        _GEMMA2,
        class_prefix="Gemma3",
        defaults={**_GEMMA2.defaults, "vocab_size": 262_208, "final_logit_softcapping": None},
        head_norms=True,
        rope_by_layer_type=True,
        caps_attention=False,
    ),
    "phi3": Architecture(
        "Phi3",
        _defaults(32_064, 3072, 8192, rms_norm_eps=1e-5),
        qkv=("qkv_proj",),
        gate_up=("gate_up_proj",),
        activation="activation_fn",
        dropouts=("resid_attn_dropout", "resid_mlp_dropout"),
        partial_rope=True,
        windows="all",
        restarts_cache=True,
    ),
    "olmo2": Architecture(
        "Olmo2",
        _defaults(50_304, 4096, 11_008, rms_norm_eps=1e-5),
        head_norms=True,
        bias_keys=_ATTENTION,
        norms=Norms(None, "post_attention_layernorm", None, "post_feedforward_layernorm"),
        rounds_last=True,
        norms_span_heads=True,
    ),
    "granite": Architecture(
        "Granite", _defaults(32_000, 4096, 11_008), bias_keys=_BOTH, multipliers=True
    ),
    "glm4": Architecture(
        "Glm4",
        _defaults(151_552, 4096, 13_696, **_heads(32, 2, head_dim=128), rms_norm_eps=1.5625e-7)
        | {"attention_bias": True, "partial_rotary_factor": 0.5},
        bias_keys=_ATTENTION,
        norms=Norms(after_attention="post_self_attn_layernorm", after_mlp="post_mlp_layernorm"),
        gate_up=("gate_up_proj",),
        activation="activation_fn",
        o_bias=False,
        rope="pairs",
        partial_rope=True,
    ),
    "smollm3": Architecture(
        "SmolLM3",
        _defaults(128_256, 2048, 11_008, **_heads(16, 4)),
        bias_keys=_BOTH,
        windows="layer_types",
    ),
    "mixtral": replace(
        _MISTRAL,
        class_prefix="Mixtral",
        defaults={**_MISTRAL.defaults, **_experts(8, 2, rms_norm_eps=1e-5)},
        experts=Sparsity(renormalizes=True),
    ),
    "qwen2_moe": replace(
        _QWEN2,
        class_prefix="Qwen2Moe",
        defaults=_defaults(151_936, 2048, 5632, **_heads(16, 16))
        | _experts(60, 4, moe_intermediate_size=1408, shared_expert_intermediate_size=5632),
        bias_keys=("qkv_bias",),
        names_window=False,
        experts=Sparsity("moe_intermediate_size", shared=True, dense_layers=True),
    ),
    "qwen3_moe": Architecture(
        "Qwen3Moe",
        _defaults(151_936, 2048, 6144, **_heads(32, 4))
        | _experts(128, 8, moe_intermediate_size=768),
        head_norms=True,
        bias_keys=_ATTENTION,
        windows="all",
        experts=Sparsity("moe_intermediate_size", dense_layers=True),
    ),
    "olmoe": Architecture(
        "Olmoe",
        _defaults(50_304, 2048, 2048, num_attention_heads=16, rms_norm_eps=1e-5) | _experts(64, 8),
        head_norms=True,
        bias_keys=_ATTENTION,
        norms_span_heads=True,
        clips_qkv=True,
        experts=Sparsity(),
    ),
}


class Multimodal(NamedTuple):
    """A model whose `model.language_model` is one of those, with its keys in `text_config`."""

    class_prefix: str
    text_type: str  # unless text_config names another
    defaults: Mapping[str, Any] | None  # without a text_config; None if the keys are at the top


MULTIMODAL = {
    "gemma3": Multimodal("Gemma3", "gemma3_text", {}),
    "mistral3": Multimodal(
        "Mistral3", "mistral", _defaults(131_072, 5120, 32_768, head_dim=128, rms_norm_eps=1e-5)
    ),
    "qwen2_5_vl": Multimodal("Qwen2_5_VL", "qwen2_5_vl_text", None),
}


def identify(module: object) -> tuple[Architecture | None, str]:
    """Only transformers' very own classes: a subclass or a namesake may compute something else."""
    kind = type(module)
    for architecture in ARCHITECTURES.values():
        if kind.__module__.startswith(architecture.package):
            is_borrowed = kind.__name__ == "Qwen2MLP"  # Qwen2.5-VL keeps that name
            role = "MLP" if is_borrowed else kind.__name__.removeprefix(architecture.class_prefix)
            return architecture, role
    return None, ""
