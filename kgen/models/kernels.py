"""The manifest entries for a model: exactly the kernels that `kgen.patch` will look for."""

import math
from dataclasses import replace
from typing import Any

from kgen.kit.errors import KgenError, within
from kgen.models import quantized
from kgen.models.config import Model
from kgen.patcher import plan
from kgen.patcher.quantized import stacking
from kgen.specs import spec
from kgen.workspace.starter import Entry

_USES = {
    "qkv": "Whole layers: q, k and v",
    "o": "Whole layers: o_proj",
    "gate_up": "Whole layers: the gate and the up projection",
    "down": "Whole layers: down_proj",
    "fp8_gate_up": "Whole layers, with many rows: the gate and the up projection",
    "fp8_down": "Whole layers, with many rows: down_proj",
    "shared_gate_up": "Whole layers: the shared expert's gate and up projection",
    "shared_down": "Whole layers: the shared expert's down_proj",
    "mlp_norm": "Whole layers: the norm before the experts",
    "router": "The router",
    "experts": "The experts",
    "norm": "Whole layers: the norm of a branch, and its add",
    "rope": "Whole layers: a prompt's queries and keys",
    "attention": "generate: attention",
    "head": "generate: the last norm and lm_head",
    "sampling": "generate: the next token",
}


def entries(model: Model, ranks: int) -> list[Entry]:
    """`ranks` GPUs share each GEMM, split as Megatron and vLLM do."""
    if ranks > 1 and model.architecture.experts:
        raise KgenError("--tp is not for a mixture of experts, whose kernels take whole experts")
    if ranks > 1 and model.scheme:
        raise KgenError("--tp is not for a quantized model, whose packed weights are not sharded")
    return merged({**_norms(model), **_gemms(model, ranks), **_whole(model, ranks)}, model)


def merged(kernels: dict[str, dict[str, Any]], model: Model) -> list[Entry]:
    """One entry for all the uses of a kernel, in the model's dtype unless it names its own."""
    uses: dict[str, tuple[list[str], dict[str, Any]]] = {}
    for use, keys in kernels.items():
        keys = {**keys, "dtype": keys.get("dtype", model.config.dtype)}
        with within(use):
            name = spec.parse(keys).name
        uses.setdefault(name, ([], keys))[0].append(use)
    return [Entry("; ".join(names), keys) for names, keys in uses.values()]


def left(model: Model) -> list[str]:
    """What gets no kernel."""
    return [] if model.activation else ["its activation, and so whole layers and generate's loop"]


def _whole(model: Model, ranks: int) -> dict[str, dict[str, Any]]:
    """For whole layers, and for the loop of `generate`."""
    if model.activation is None:
        return {}
    layer, kernels = layer_of(model, ranks), dict[str, plan.Entry]()

    def add(roles: dict[str, plan.Entry], remark: str) -> None:
        for role, keys in roles.items():
            if keys not in kernels.values() or not remark:
                kernels[_use(_USES, role) + remark] = keys

    for mlp in model.mlps:
        plain = replace(layer, intermediate=mlp.width, experts=mlp.experts)
        for remark, kind in quantized.kinds(model, plain).items():
            add(kind.block_kernels(), remark)
            for unlike in quantized.with_own_orders(kind):
                add(unlike.block_kernels(), f"{remark}, if their orders differ")
    add(layer.step_kernels(model.config.vocab_size, quantized.head(model)), "")
    return kernels


def _use(uses: dict[str, str], role: str) -> str:
    stack, _, part = role.partition(" ")
    return uses[stack] + (f", part {int(part) + 1} alone" if part else "")


def layer_of(model: Model, ranks: int) -> plan.Layer:
    """But for its MLP, which may differ from layer to layer."""
    architecture, config = model.architecture, model.config
    return plan.Layer(
        architecture=architecture,
        hidden=config.hidden_size,
        intermediate=0,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=config.head_dim,
        rotary_dim=model.rotary_dim,
        eps=config.rms_norm_eps,
        activation=model.activation or "",
        qkv_bias=model.qkv_bias,
        o_bias=config.attention_bias and architecture.o_bias,
        mlp_bias=config.mlp_bias,
        residual_multiplier=model.options.residual_multiplier,
        ranks=ranks,
    )


def _norms(model: Model) -> dict[str, dict[str, Any]]:
    architecture, config = model.architecture, model.config

    def norm(family: str, width: int, **others: str) -> dict[str, Any]:
        keys = {"family": family, "hidden_size": width, "eps": config.rms_norm_eps}
        return keys | architecture.norm_parameters | others

    norms = {"The hidden state's norms": norm("rmsnorm", config.hidden_size)}
    if architecture.adds_then_normalizes:
        fused = norm("fused_add_rmsnorm", config.hidden_size, residual="return")
        norms["The residual add and post_attention_layernorm"] = fused
    if architecture.norms_span_heads:
        norms["q_norm"] = norm("rmsnorm", config.num_attention_heads * config.head_dim)
        norms["k_norm"] = norm("rmsnorm", config.num_key_value_heads * config.head_dim)
    elif architecture.head_norms:
        norms["q_norm and k_norm"] = norm("rmsnorm", config.head_dim)
    return norms


def _gemms(model: Model, ranks: int) -> dict[str, dict[str, Any]]:
    config = model.config

    def share(name: str) -> int:
        total: int = getattr(config, name)
        if total % ranks:
            raise KgenError(f"--tp {ranks} does not divide {name}, which is {total}")
        return total // ranks

    def gemm(n: int, k: int, bias: bool = False, **others: str) -> dict[str, Any]:
        return {"family": "gemm", "n": n, "k": k, **({"bias": True} if bias else {}), **others}

    queries = share("num_attention_heads") * config.head_dim
    # With more GPUs than key and value heads, each GPU holds a copy of one.
    copied = ranks % config.num_key_value_heads == 0
    keys = (1 if copied else share("num_key_value_heads")) * config.head_dim
    hidden, whole = config.hidden_size, ranks == 1  # a partial sum must not get the bias
    o_bias = config.attention_bias and model.architecture.o_bias
    is_gated = model.gated_by_silu and len(model.architecture.gate_up) > 1
    gating = {"epilogue": "silu_mul"} if is_gated else {}
    gemms: dict[str, plan.Entry] = {}
    for width, experts in model.mlps:
        owner = "The shared expert's " if experts else ""
        uses = {
            "qkv": "q_proj, k_proj and v_proj, stacked",
            "o": "o_proj",
            "gate_up": f"{owner}gate_proj and up_proj, stacked",
            "down": f"{owner}down_proj",
        }
        dense = {
            "qkv": gemm(queries + 2 * keys, hidden, model.qkv_bias),
            "o": gemm(hidden, queries, o_bias and whole),
        }
        if inner := width if experts else share("intermediate_size"):
            dense["gate_up"] = gemm(2 * inner, hidden, config.mlp_bias, **gating)
            dense["down"] = gemm(hidden, inner, config.mlp_bias and whole)
        plain = replace(layer_of(model, ranks), intermediate=width, experts=experts)
        for remark, kind in quantized.kinds(model, plain).items():
            gemms |= {_use(uses, role) + remark: e for role, e in kind.packed_as(dense).items()}
    head = gemm(math.ceil(config.vocab_size / ranks), hidden)
    return gemms | {"lm_head": stacking.packed(head, quantized.head(model))}
