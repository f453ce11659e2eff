"""A gated delta net: a short convolution, the delta rule on a decaying state, and a gated norm."""

import copy
from dataclasses import dataclass
from typing import Any, Literal, Self

import torch
import torch.nn.functional as F

from .. import probes
from ..errors import UnsupportedError
from ..linear import Linear
from ..norm import RMSNorm
from ..parts import Binder, find, tensor
from ..probes import HIDDEN
from .recurrent import Convolve, RecurrentMixer

SIZES = ("num_k_heads", "num_v_heads", "head_k_dim", "head_v_dim", "conv_kernel_size")
_PROJECTIONS = {
    "split": ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"),
    "interleaved": ("in_proj_qkvz", "in_proj_ba"),
}
# Of a probe.
_KEY_HEADS, _HEADS, _KEY_DIM, _VALUE_DIM = 2, 4, 3, 5
_KEYS, _VALUES = _KEY_HEADS * _KEY_DIM, _HEADS * _VALUE_DIM
_WIDTHS = {
    "split": (2 * _KEYS + _VALUES, _VALUES, _HEADS, _HEADS),
    "interleaved": (2 * _KEYS + 2 * _VALUES, 2 * _HEADS),
}


@dataclass
class GatedDeltaNet(RecurrentMixer):
    """The default describes Qwen3.5. Qwen3-Next interleaves its projections by key head."""

    layout: Literal["split", "interleaved"] = "split"

    has_steps = True

    def bind(self, binder: Binder, norm: RMSNorm | None, alpha: float | None) -> None:
        module, self.projections = binder.module, _PROJECTIONS[self.layout]
        binder.claim(*SIZES, "activation", "layer_idx", others=["A_log", "dt_bias"])
        binder["conv1d"].claim(weights=["weight"])
        binder["norm"].claim("variance_epsilon", "activation", others=["weight"])
        key_heads, heads, key_dim, value_dim, self.taps = (getattr(module, n) for n in SIZES)
        self.channels = 2 * key_heads * key_dim + heads * value_dim
        self.state_shape = (heads, key_dim, value_dim)
        if {module.activation, getattr(module.norm, "activation", "silu")} != {"silu"}:
            raise UnsupportedError("no kernel has its delta net's activation")

        # Quantizers leave the narrow projections of the gates alone. Those then take a launch too.
        names, half = self.projections, len(self.projections) // 2
        kinds = {type(find(binder.table, binder[name].module)) for name in names}
        groups = [names] if kinds == {Linear} else [names[:half], names[half:]]
        widths = (self.channels + heads * (value_dim + 2), heads * value_dim)
        self.bind_projections(binder, groups, norm, alpha, *widths)
        if module.conv1d.bias is not None:
            raise UnsupportedError("its delta net has a bias")
        sizes = {"key_heads": key_heads, "value_heads": heads, "key_dim": key_dim}
        sizes |= {"value_dim": value_dim, "taps": self.taps, "eps": module.norm.variance_epsilon}
        self.kernel = binder.kernel(
            "gated_delta_net", **sizes, layout=self.layout, early_loads=True
        )

    def fallback_reason(self, module: Any) -> str | None:
        taps, *others = self.weights(module)
        is_mixed = any(each.dtype not in (taps.dtype, torch.float32) for each in others)
        return "its delta net's weights differ in dtype" if is_mixed else None

    def weights(self, module: Any) -> list[torch.Tensor]:
        """As the kernel takes them."""
        taps, norm = (tensor(module._modules[name], "weight") for name in ("conv1d", "norm"))
        return [taps.squeeze(1), tensor(module, "A_log"), tensor(module, "dt_bias"), norm]

    def small(self, module: Any) -> tuple[Self, Any]:
        mixer, channels = copy.copy(self), 2 * _KEYS + _VALUES
        mixer.channels, mixer.state_shape = channels, (_HEADS, _KEY_DIM, _VALUE_DIM)
        given: dict[str, Any] = dict(zip(SIZES, (_KEY_HEADS, *mixer.state_shape), strict=False))
        given |= {"key_dim": _KEYS, "value_dim": _VALUES, "conv_dim": channels, "layer_idx": 0}
        for name, width in zip(mixer.projections, _WIDTHS[mixer.layout], strict=True):
            given[name] = probes.Linear(HIDDEN, width, bias=False)
        given["conv1d"] = probes.small(module.conv1d, weight=probes.random(channels, 1, mixer.taps))
        given["norm"] = probes.small(module.norm, weight=probes.random(_VALUE_DIM))
        given |= {"A_log": probes.random(_HEADS) - 1, "dt_bias": probes.random(_HEADS)}
        return mixer, probes.small(module, **given, out_proj=probes.Linear(_VALUES, HIDDEN))

    def formula(self, module: Any, x: Any, convolve: Convolve, state: Any, **options: Any) -> Any:
        (_, rate, bias, norm), (q, k, v, z, b, a) = self.weights(module), self._split(x)
        q, k, v = F.silu(convolve(torch.cat([q, k, v], -1))).split([_KEYS, _KEYS, _VALUES], -1)
        q, k = (each.view(-1, _KEY_HEADS, _KEY_DIM, 1) for each in (q, k))
        q, k = (each * (each.square().sum(2, True) + 1e-6).rsqrt() for each in (q, k))
        q, k = (each.repeat_interleave(_HEADS // _KEY_HEADS, 1) for each in (q, k))
        state = state * (-rate.exp() * F.softplus(a + bias)).exp()[..., None, None]
        error = v.view(-1, _HEADS, 1, _VALUE_DIM) - k.mT @ state
        state = state + k * error * b.sigmoid()[..., None, None]
        y = (q.mT @ state)[:, :, 0] * _KEY_DIM**-0.5
        y = y * (y.square().mean(-1, True) + module.norm.variance_epsilon).rsqrt() * norm
        return y.flatten(1) * F.silu(z), state

    def _split(self, row: torch.Tensor) -> list[torch.Tensor]:
        """Into q, k, v, z, b and a."""
        groups = 1 if self.layout == "split" else _KEY_HEADS
        found = []
        wide, narrow = row.split([2 * _KEYS + 2 * _VALUES, 2 * _HEADS], -1)
        for part, widths in ((wide, (_KEYS, _KEYS, _VALUES, _VALUES)), (narrow, (_HEADS, _HEADS))):
            pieces = part.unflatten(1, (groups, -1)).split(
                [width // groups for width in widths], -1
            )
            found += [piece.flatten(1) for piece in pieces]
        return found
