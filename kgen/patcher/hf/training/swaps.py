"""Swaps each module of a language model that a kernel with a backward pass can serve."""

from typing import Any

from ...decoder import Decoder
from ...ffn.dense import GatedMlp
from ...layer import Layer
from ...mixers.attention import Attention
from ...norm import RMSNorm
from .. import fsdp
from ..walk import Walk
from . import modules
from .head import HeadAndLoss
from .layer import WholeLayer

_SWAPS: dict[type, Any] = {
    Decoder: HeadAndLoss,
    Layer: WholeLayer,
    Attention: modules.Rope,
    GatedMlp: modules.Gating,
    RMSNorm: modules.Norm,
}


def swap_all(walk: Walk) -> None:
    """A layer's modules keep kernels of their own, for the calls that the whole layer declines."""
    for module in walk.pending() if walk.training else ():
        part = walk.context.part_of(own := fsdp.unwrapped(module))
        if isinstance(part, Decoder) and (walk.keep_logits or not part.is_text_only):
            continue
        if make := next((_SWAPS[kind] for kind in _SWAPS if isinstance(part, kind)), None):
            swap = walk.swap(module, lambda _, context: make(own, context))
            walk.covered.update(module.modules() if isinstance(swap, WholeLayer) else ())
