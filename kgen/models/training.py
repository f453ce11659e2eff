"""The manifest entries that `kgen.patch(model, training=True)` looks for in a language model."""

from dataclasses import dataclass, replace
from typing import Any

from kgen.kit import fields
from kgen.kit.dtypes import DType
from kgen.kit.errors import KgenError, within
from kgen.models import config, kernels
from kgen.patcher.training import plan
from kgen.workspace.starter import Entry

_USES = {
    "qkv": "q, k and v",
    "o": "o_proj",
    "gate_up": "the gate and the up projection",
    "down": "down_proj",
    "norm": "the norm of a branch, and its add",
    "rope": "the queries and keys",
}


@dataclass(frozen=True, kw_only=True)
class _Logits:
    logits_scaling: float = fields.real("", 2**-16, 2**16, 1.0)
    final_logit_softcapping: float = fields.real("", 0, 1e3, 0.0)


def entries(document: config.Document) -> list[Entry]:
    model = config.describe(document)
    if model.architecture.experts:
        raise KgenError("--training is not for a mixture of experts, which has no backward pass")
    layer = replace(kernels.layer_of(model, 1), intermediate=model.config.intermediate_size)
    whole = plan.layer_kernels(layer)
    uses = {_USES[role]: keys for role, keys in whole.items() if model.activation or role == "rope"}
    if model.activation:
        uses["the gate and the up projection of a layer that does not run whole"] = plan.mlp_kernel(
            layer
        )
    uses |= _norms(model)
    if document.model_type == document.text_type:
        uses["lm_head and the loss"] = _loss(document, model)
    return kernels.merged({f"Training: {use}": keys for use, keys in uses.items()}, model)


def _norms(model: config.Model) -> dict[str, dict[str, Any]]:
    """Under autocast the weights and the residual stream are float32, and a branch is not."""
    architecture, sizes = model.architecture, model.config
    norm = plan.norm_kernel(architecture, sizes.hidden_size, sizes.rms_norm_eps)
    norms = {"the norms": norm, "the norms of float32 weights": norm | {"dtype": DType.FLOAT32}}
    if architecture.norms.after_attention and sizes.dtype != DType.FLOAT32:
        out_dtype = sizes.dtype if architecture.rounds_last else DType.FLOAT32
        dtypes = {"weight_dtype": DType.FLOAT32, "out_dtype": out_dtype}
        norms["the norms after a branch, under autocast"] = norm | dtypes
    return norms


def _loss(document: config.Document, model: config.Model) -> dict[str, Any]:
    architecture, sizes = model.architecture, model.config
    given = {**architecture.defaults, **document.text_keys}
    obeyed = {
        "logits_scaling": architecture.multipliers,
        "final_logit_softcapping": architecture.gemma_style,
    }
    with within(document.source):
        known = {key: given[key] for key in obeyed if obeyed[key] and given.get(key) is not None}
        logits = fields.parse(_Logits, known)
    after = (logits.logits_scaling, logits.final_logit_softcapping)
    return plan.loss_kernel(sizes.hidden_size, sizes.vocab_size, *after)
