"""A decoder layer's sizes, by its config: an adapter or a shard would hide those of its weights."""

from collections.abc import Sequence
from typing import Any

import torch

from .. import plan
from ..anatomy import activation_of, rotary_dim
from ..architectures import Architecture
from ..guard import UnsupportedError
from ..linears import is_plain


def measure(layer: Any, architecture: Architecture) -> plan.Layer:
    if architecture.experts:
        raise UnsupportedError("a mixture of experts has no backward pass")
    attention, mlp = layer.self_attn, layer.mlp
    try:
        config, head_dim = attention.config, attention.head_dim
        linears = (getattr(attention, architecture.qkv[0]), attention.o_proj, mlp.down_proj)
        activation = activation_of(getattr(mlp, architecture.activation))
    except AttributeError:
        raise UnsupportedError(f"its modules are not those of {type(layer).__name__}") from None
    qkv_bias, o_bias, mlp_bias = (getattr(each, "bias", None) is not None for each in linears)
    return plan.Layer(
        architecture=architecture,
        hidden=config.hidden_size,
        intermediate=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        rotary_dim=rotary_dim(layer, architecture),
        eps=config.rms_norm_eps,
        activation=activation or "",
        qkv_bias=qkv_bias,
        o_bias=o_bias,
        mlp_bias=mlp_bias,
        residual_multiplier=layer.residual_multiplier if architecture.multipliers else 1.0,
    )


def require_fit(linears: Sequence[Any], entry: plan.Entry) -> None:
    """They must be the weights of this GEMM."""
    if not all(map(is_plain, linears)):
        raise UnsupportedError("its projections are not plain linear layers")
    if entry.get("epilogue") == "_mul":
        raise UnsupportedError("no kernel has its activation")
    shapes = [linear.weight.shape for linear in linears]
    if (
        sum(shape[0] for shape in shapes) != entry["n"]
        or {shape[1:] for shape in shapes} != {(entry["k"],)}
        or len(set(shapes[-2:])) > 1
        or {linear.bias is not None for linear in linears} != {"bias" in entry}
    ):
        raise UnsupportedError("its projections do not have the sizes and biases of its config")


def operands(linears: Sequence[Any]) -> list[list[torch.Tensor]]:
    """A GEMM's weights, and then any biases."""
    weights = [linear.weight for linear in linears]
    return [weights] if linears[0].bias is None else [weights, [each.bias for each in linears]]
