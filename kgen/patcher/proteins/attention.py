"""Triangle attention."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from .module import Call, Options, PairModule
from .probing import Form, Layers, Place, layers_of

_WIDE = ("to_q", "to_k", "to_v", "gate")


class Attention(PairModule):
    family = "triangle_attention"
    flags, chunks = ("transpose_bias", "inplace_safe"), ("chunk_size",)
    back_ends = (
        "use_kernels",
        "use_lma",
        "use_memory_efficient_kernel",
        "use_deepspeed_evo_attention",
        "use_cueq_triangle_kernels",
        "use_triton_triangle_kernels",
        "use_cuequivariance_attention",
        "triangle_attention",
    )

    @staticmethod
    def forms(module: nn.Module) -> Iterator[Form]:
        norms, linears = layers_of(module)
        if len(norms) != 1 or len(linears) != len(_WIDE) + 2:
            return
        ((norm, dim),) = norms.items()
        for to_bias, to_out in itertools.permutations(linears, 2):
            heads, hidden = linears[to_bias][0], linears[to_out][1]
            wide = [path for path in linears if path not in (to_bias, to_out)]
            shapes = [linears[path] for path in (to_bias, to_out, *wide)]
            if shapes != [(heads, dim), (dim, hidden), *[(hidden, dim)] * len(_WIDE)]:
                continue
            if not 0 < heads < hidden or hidden % heads:
                continue
            sizes = {"dim": dim, "heads": heads, "head_dim": hidden // heads}
            for order, node, transposed in itertools.product(
                itertools.permutations(wide), ("starting", "ending"), (False, True)
            ):
                paths = {"norm": norm, "to_bias": to_bias, "to_out": to_out}
                paths |= zip(_WIDE, order, strict=True)
                places = {name: Place(path) for name, path in paths.items()}
                yield Form(places, {**sizes, "node": node, "transpose_bias": transposed})

    @staticmethod
    def definition(layers: Layers, x: torch.Tensor, mask: Any) -> torch.Tensor:
        chosen = layers.form.parameters
        axes = (1, 2) if chosen["node"] == "ending" else (1, 1)
        z, kept = layers.norm(x.transpose(*axes), "norm"), mask.transpose(*axes)[:, :, None, None]
        q, k, v, gate = (
            layers.linear(z, name).unflatten(-1, (chosen["heads"], -1)) for name in _WIDE
        )
        bias = layers.linear(z, "to_bias").movedim(-1, 1)[:, None]
        logits = torch.einsum("bijhc,bikhc->bihjk", q, k) * chosen["head_dim"] ** -0.5
        logits += bias.mT if chosen["transpose_bias"] else bias
        weights = (logits + (kept - 1) * 1e30).softmax(-1)
        mixed = torch.einsum("bihjk,bikhc->bijhc", weights, v) * gate.sigmoid()
        return layers.linear(mixed.flatten(-2), "to_out").transpose(*axes)

    def _varied(self, form: Form, options: Options) -> Form:
        transposed = options.get("transpose_bias", form.parameters["transpose_bias"])
        return form._replace(parameters={**form.parameters, "transpose_bias": transposed})

    def _has_biases(self, weights: Mapping[str, torch.Tensor]) -> bool:
        return self._all_or_no_biases(weights, ("gate", "to_out"), always=("norm",))

    def _keywords(self, call: Call) -> Options:
        """In small chunks, the original's logits and their softmax take less than q, k and v."""
        lines = call.options.get("chunk_size")
        return {"low_memory": lines is not None and 2 * lines < 3 * self._parameters["head_dim"]}
