"""What a config.json says of a mixture of experts."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from kgen.kit import fields
from kgen.kit.errors import KgenError, quote
from kgen.patcher import plan
from kgen.patcher.architectures import Sparsity

_LARGEST = 2**24


@dataclass(frozen=True, kw_only=True)
class _Keys:
    num_experts: int = fields.integer("", 0, _LARGEST)
    num_experts_per_tok: int = fields.integer("", 1, _LARGEST)
    norm_topk_prob: bool = fields.flag("")
    intermediate_size: int = fields.integer("", 1, _LARGEST)
    moe_intermediate_size: int = fields.integer("", 1, _LARGEST, 1)
    shared_expert_intermediate_size: int = fields.integer("", 1, _LARGEST, 1)
    num_hidden_layers: int = fields.integer("", 1, 2**16, 24)
    decoder_sparse_step: int = fields.integer("", 1, _LARGEST, 1)


class Mlp(NamedTuple):
    """What follows attention in one kind of layer."""

    width: int  # of the MLP that every token takes, or 0
    experts: plan.Experts | None = None


def mlps(sparsity: Sparsity, given: Mapping[str, Any], hidden: int) -> tuple[Mlp, ...]:
    """Each kind that the model has."""
    if "num_local_experts" in given:  # transformers takes either name
        given = {**given, "num_experts": given["num_local_experts"]}
    keys = fields.parse(_Keys, {k: given[k] for k in fields.fields_of(_Keys) if k in given})
    experts = plan.Experts(
        hidden=hidden,
        intermediate=getattr(keys, sparsity.width_key),
        count=keys.num_experts,
        top_k=keys.num_experts_per_tok,
        renormalize=sparsity.renormalizes or keys.norm_topk_prob,
        shared=sparsity.shared,
    )
    sparse = Mlp(keys.shared_expert_intermediate_size * sparsity.shared, experts)
    if not sparsity.dense_layers:
        return (sparse,)
    if not isinstance(dense := given.get("mlp_only_layers", []), list):
        raise KgenError(f"mlp_only_layers: needs a list of layers' numbers, got {quote(dense)}")
    kinds = (
        sparse
        if keys.num_experts and index not in dense and (index + 1) % keys.decoder_sparse_step == 0
        else Mlp(keys.intermediate_size)
        for index in range(keys.num_hidden_layers)
    )
    return tuple(dict.fromkeys(kinds))
