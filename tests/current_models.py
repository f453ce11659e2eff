"""Small configs of the architectures beyond Llama's and Qwen's, with all that sets each apart."""

import pytest

_LATENT = {"kv_lora_rank": 32, "qk_nope_head_dim": 24, "qk_rope_head_dim": 16, "v_head_dim": 20}
_LATENT |= {"num_key_value_heads": 4, "head_dim": 16}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_GROUPS = {"n_routed_experts": 6, "n_group": 3, "topk_group": 2, "routed_scaling_factor": 2.5}
_DEEPSEEK = _EXPERTS | _GROUPS | {"first_k_dense_replace": 1}
_YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0}
_YARN |= {"original_max_position_embeddings": 3}
_SLIDING = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA = _SLIDING | {"head_dim": 16, "global_head_dim": 32, "final_logit_softcapping": 2.0}
_GEMMA |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 96}
_WIDE_KEYS = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_CONV = {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}
_GRANITE = {"layer_types": ["mamba", "attention"], "shared_intermediate_size": 32}
_GRANITE |= {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 16, "mamba_expand": 1}
_GRANITE |= {"mamba_chunk_size": 4, "residual_multiplier": 0.3, "embedding_multiplier": 3.0}
_NEMOTRON = _EXPERTS | _GROUPS | {"moe_shared_expert_intermediate_size": 64}

# By a name that starts with the model_type.
CONFIGS = {
    "deepseek_v3": _LATENT | _DEEPSEEK | {"q_lora_rank": 32, "rope_parameters": _YARN},
    "gemma4_text": _GEMMA
    | _WIDE_KEYS
    | {"enable_moe_block": True, "num_experts": 5}
    | {"top_k_experts": 2, "moe_intermediate_size": 32},
    "gemma4_text small": _GEMMA
    | {"hidden_size_per_layer_input": 16, "use_double_wide_mlp": True}
    | {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": _SLIDING["layer_types"] * 2,
    },
    "gemma4_unified_text": _GEMMA | _WIDE_KEYS,
    "glm4_moe": _DEEPSEEK | {"use_qk_norm": True, "attention_bias": True},
    "glm4_moe_lite": _LATENT
    | _EXPERTS
    | {"n_routed_experts": 5, "q_lora_rank": None, "rope_interleave": False},
    "gpt_oss": _SLIDING
    | {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 32},
    "granitemoehybrid": _GRANITE | {"num_local_experts": 5, "intermediate_size": 32},
    "granitemoehybrid dense": _GRANITE
    | {"num_local_experts": 0, "position_embedding_type": "rope"},
    "lfm2": _CONV,
    "lfm2_moe": _CONV | _EXPERTS | {"num_experts": 5, "num_dense_layers": 1},
    "minimax_m2": {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 32}
    | {"partial_rotary_factor": 0.5},
    "mistral4": {"architectures": ["Mistral4ForCausalLM"]}
    | _LATENT
    | _DEEPSEEK
    | {"q_lora_rank": 32, "head_dim": 40}
    | {"rope_parameters": _YARN | {"llama_4_scaling_beta": 1.0, "partial_rotary_factor": 0.4}},
    "muse_glimmer": _SLIDING | {"layer_rope_theta": [100.0, 0]},
    "nemotron_h latent": _NEMOTRON
    | {"layers_block_type": ["attention", "moe"], "moe_latent_size": 32, "mlp_bias": True},
    "nemotron_h": _NEMOTRON
    | {"layers_block_type": ["mamba", "moe", "attention", "mlp"], "num_hidden_layers": 4}
    | {"mamba_num_heads": 4, "mamba_head_dim": 16, "ssm_state_size": 16, "n_groups": 2}
    | {"chunk_size": 4, "time_step_min": 0.3, "time_step_max": 1.0},
}


def slow_except(*names):
    return [pytest.param(n, marks=[pytest.mark.slow] * (n not in names)) for n in CONFIGS]
