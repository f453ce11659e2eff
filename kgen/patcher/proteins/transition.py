"""The transition: a norm, a wide activation, and a projection back."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from .module import PairModule, broadcasts
from .probing import Form, Layers, Place, layers_of

_WIDEST = 256  # that the kernel takes; a large model's MLPs are not worth probing
_ROLES = {2: ("relu", ("up", "down")), 3: ("swiglu", ("gate", "up", "down"))}


class Transition(PairModule):
    family = "transition"
    chunks = ("chunk_size", "ckpt_chunk_size")
    further_gains = (16.0,)  # a clamp shows only on large activations, and GELU only on small ones

    @staticmethod
    def forms(module: nn.Module) -> Iterator[Form]:
        norms, linears = layers_of(module)
        if len(norms) != 1 or len(linears) not in _ROLES:
            return
        ((norm, dim),), (activation, roles) = norms.items(), _ROLES[len(linears)]
        for order in itertools.permutations(linears):
            *wide, down = (linears[path] for path in order)
            if down[0] == dim <= _WIDEST and all(shape == down[::-1] for shape in wide):
                paths = {"norm": norm, **dict(zip(roles, order, strict=True))}
                places = {name: Place(path) for name, path in paths.items()}
                yield Form(places, {"dim": dim, "hidden_dim": down[1], "activation": activation})

    @staticmethod
    def definition(layers: Layers, x: torch.Tensor, mask: Any) -> torch.Tensor:
        z = layers.norm(x, "norm")
        up, is_gated = layers.linear(z, "up"), "gate" in layers.form.places
        y = layers.linear(F.silu(layers.linear(z, "gate")) * up if is_gated else up.relu(), "down")
        return y if mask is None else y * mask[..., None]

    def _has_mask(self, names: Sequence[str]) -> bool:
        return len(names) > 1 and "mask" in names[1]

    def _fits(self, x: torch.Tensor, mask: torch.Tensor | None) -> bool:
        return broadcasts(mask, x)
