"""Mamba-2: a short convolution, a state that decays by each token's time step, and a gated norm."""

import copy
from typing import Any, Self

import torch
import torch.nn.functional as F

from .. import probes
from ..errors import UnsupportedError
from ..norm import RMSNorm
from ..parts import Binder, tensor
from ..probes import HIDDEN
from .recurrent import Convolve, RecurrentMixer

_SIZES = ("num_heads", "head_dim", "ssm_state_size", "n_groups", "conv_kernel_size")
_VECTORS = ("A_log", "dt_bias", "D")


class Mamba2(RecurrentMixer):
    def bind(self, binder: Binder, norm: RMSNorm | None, alpha: float | None) -> None:
        module = binder.module
        binder.claim(*_SIZES, "activation", "time_step_limit", "layer_idx", weights=_VECTORS)
        binder["conv1d"].claim(weights=["weight", "bias"])
        binder["norm"].claim("variance_epsilon", "group_size", weights=["weight"])
        binder["act"].claim()
        if module.activation != "silu":
            raise UnsupportedError("no kernel has its convolution's activation")
        heads, head_dim, size, groups, self.taps = (getattr(module, name) for name in _SIZES)
        inner, self.state_shape = heads * head_dim, (heads, head_dim, size)
        self.channels = inner + 2 * groups * size
        self._norm_groups = inner // getattr(module.norm, "group_size", inner)
        widths = (inner + self.channels + heads, inner)
        self.bind_projections(binder, [self.projections], norm, alpha, *widths)
        entry = {"heads": heads, "head_dim": head_dim, "state_size": size, "groups": groups}
        entry |= {"norm_groups": self._norm_groups, "taps": self.taps}
        entry |= {"conv_bias": module.conv1d.bias is not None, "eps": module.norm.variance_epsilon}
        self.kernel = binder.kernel("mamba2", **entry, early_loads=True)

    def weights(self, module: Any) -> list[torch.Tensor]:
        conv, norm = module._modules["conv1d"], module._modules["norm"]
        found = [tensor(conv, "weight").squeeze(1), tensor(conv, "bias")]
        found += [*(tensor(module, name) for name in _VECTORS), tensor(norm, "weight")]
        return [each for each in found if each is not None]

    def prefill_options(self, module: Any, mask: torch.Tensor | None = None) -> dict[str, Any]:
        least, most = module.time_step_limit
        return {
            "mask": mask if mask is None else mask.flatten() != 0,
            "dt_min": least,
            "dt_max": most,
        }

    def small(self, module: Any) -> tuple[Self, Any]:
        mixer, groups = copy.copy(self), min(module.n_groups, 2)
        heads, head_dim, size = mixer.state_shape = (4, 3, 5)
        mixer._norm_groups = min(self._norm_groups, groups)
        inner, mixer.channels = heads * head_dim, heads * head_dim + 2 * groups * size
        given: dict[str, Any] = dict(zip(_SIZES, (*mixer.state_shape, groups), strict=False))
        given |= {"intermediate_size": inner, "conv_dim": mixer.channels, "chunk_size": 4}
        given |= {name: probes.random(heads) - 1 for name in _VECTORS} | {"layer_idx": 0}
        given["in_proj"] = probes.Linear(HIDDEN, inner + mixer.channels + heads, bias=False)
        taps, bias = probes.random(mixer.channels, 1, self.taps), probes.random(mixer.channels)
        bias = None if module.conv1d.bias is None else bias  # type: ignore[assignment]
        given["conv1d"] = probes.small(module.conv1d, weight=taps, bias=bias)
        size, weight = inner // mixer._norm_groups, probes.random(inner)
        given["norm"] = probes.small(module.norm, weight=weight, group_size=size)
        return mixer, probes.small(module, **given, out_proj=probes.Linear(inner, HIDDEN))

    def formula(self, module: Any, x: Any, convolve: Convolve, state: Any, **options: Any) -> Any:
        (heads, head_dim, size), bias = self.state_shape, module.conv1d.bias
        z, inputs, dt = x.split([heads * head_dim, self.channels, heads], -1)
        mixed = F.silu(convolve(inputs) + (0 if bias is None else bias)) * options.get("mask", 1)
        values = mixed[:, : heads * head_dim].view(-1, heads, head_dim, 1)
        groups = mixed[:, heads * head_dim :].unflatten(1, (-1, 1, size))
        B, C = groups.repeat_interleave(heads // module.n_groups, 1).chunk(2, 1)
        dt = F.softplus(dt + module.dt_bias).clamp(options.get("dt_min", 0), options.get("dt_max"))
        decay = (-module.A_log.exp() * dt).exp()
        state = state * decay[..., None, None] + dt[..., None, None] * values * B
        y = (state @ C.mT + module.D[:, None, None] * values).flatten(1) * F.silu(z)
        y = y.unflatten(1, (self._norm_groups, -1))
        y = y * (y.square().mean(-1, True) + module.norm.variance_epsilon).rsqrt()
        return y.flatten(1) * module.norm.weight, state
