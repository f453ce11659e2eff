"""A decoder layer: how it joins its modules, and then each of those."""

from typing import Any

import torch
from torch import nn

from .. import unfused
from ..architectures import Architecture
from ..kernels import Kernels
from ..plan import Layer
from . import comparison, copies
from .attention import cache_name, require_attention
from .mlp import require_experts, require_mlp
from .norm import require_norm


def require_layer(layer: Any, kernels: Kernels, sizes: Layer) -> None:
    architecture, mlp = sizes.architecture, layer.mlp
    require_residuals(layer, kernels, architecture)
    for name in filter(None, architecture.norms):
        require_norm(getattr(layer, name), kernels, architecture)
    require_attention(layer.self_attn, kernels, sizes)
    if sizes.experts is not None:
        require_experts(mlp, kernels)
        mlp = mlp._modules.get("shared_expert")
    if mlp is not None:
        require_mlp(mlp, kernels, architecture, sizes.activation)


def require_residuals(layer: Any, kernels: Kernels, architecture: Architecture) -> None:
    """Whatever its modules compute."""

    def probe() -> None:
        attention = _Attention()
        dropouts = {name: nn.Identity() for name in architecture.dropouts}
        twin = copies.small(layer, dropouts | {"self_attn": attention})
        names = ("attention_mask", "position_embeddings", "position_ids", cache_name(layer))
        given = {name: object() for name in names}
        for gain, training in comparison.TRIALS:
            x = copies.rows(gain)
            got = copies.in_mode(twin, training)(x.clone(), **given)
            if attention.given != given:
                raise comparison.MismatchError("it gives its attention other arguments")
            branch, _ = attention(unfused.normalized(twin, architecture.norms.before_attention, x))
            expected = unfused.after_attention(twin, architecture, x, branch)
            comparison.require_close("its result", got, expected)

    comparison.require(layer, probe, kernels)


class _Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.marker, self.given = copies.Marker(), dict[str, Any]()

    def forward(self, hidden_states: torch.Tensor, **given: Any) -> Any:
        self.given = {n: v for n, v in given.items() if v is not None and n != "use_cache"}
        return self.marker(hidden_states), None
