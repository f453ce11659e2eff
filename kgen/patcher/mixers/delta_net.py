"""A gated delta net: a short convolution, the delta rule on a decaying state, and a gated norm."""

from dataclasses import dataclass
from typing import Any, Literal

import torch

from ..batch import Batch
from ..errors import UnsupportedError
from ..kernels import Launch
from ..linear import Linear
from ..linear.projection import Projection
from ..linear.sharded import Columns
from ..norm import RMSNorm
from ..parts import Binder, find, tensor
from ..state.recurrent import RecurrentState
from . import Mixer, Settings

SIZES = ("num_k_heads", "num_v_heads", "head_k_dim", "head_v_dim", "conv_kernel_size")
_PROJECTIONS = {
    "split": ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"),
    "interleaved": ("in_proj_qkvz", "in_proj_ba"),
}


@dataclass
class GatedDeltaNet(Mixer):
    """The default describes Qwen3.5. Qwen3-Next interleaves its projections by key head."""

    layout: Literal["split", "interleaved"] = "split"

    kind = "delta_net"

    def bind(self, binder: Binder, norm: RMSNorm | None, alpha: float | None) -> None:
        module, self.projections = binder.module, _PROJECTIONS[self.layout]
        binder.claim(*SIZES, "activation", "layer_idx", others=["A_log", "dt_bias"])
        binder["conv1d"].claim(weights=["weight"])
        binder["norm"].claim("variance_epsilon", "activation", others=["weight"])
        key_heads, heads, key_dim, value_dim, self.taps = (getattr(module, n) for n in SIZES)
        self.channels = 2 * key_heads * key_dim + heads * value_dim
        self.state_shape = (heads, key_dim, value_dim)
        self.state_bytes = heads * key_dim * value_dim * torch.float32.itemsize
        if {module.activation, getattr(module.norm, "activation", "silu")} != {"silu"}:
            raise UnsupportedError("no kernel has its delta net's activation")

        # Quantizers leave the narrow projections of the gates alone. Those then take a launch too.
        names, half = self.projections, len(self.projections) // 2
        kinds = {type(find(binder.table, binder[name].module)) for name in names}
        groups = [names] if kinds == {Linear} else [names[:half], names[half:]]
        gathered = Columns(gathers=True)
        self._inputs = [Projection(binder, *each, norm=norm, split=gathered) for each in groups]
        self._out = Projection(binder, "out_proj", alpha=alpha, split=gathered)
        if module.conv1d.bias is not None or any(each.linear.has_bias for each in self._inputs):
            raise UnsupportedError("its delta net has a bias")
        width, self.hidden = sum(each.n for each in self._inputs), self._inputs[0].k
        if (width, self._out.k, module.conv1d.weight.shape) != (
            self.channels + heads * (value_dim + 2),
            heads * value_dim,
            (self.channels, 1, self.taps),
        ):
            raise UnsupportedError("its projections do not fit together in size")
        sizes = {"key_heads": key_heads, "value_heads": heads, "key_dim": key_dim}
        sizes |= {"value_dim": value_dim, "taps": self.taps, "eps": module.norm.variance_epsilon}
        self.kernel = binder.kernel(
            "gated_delta_net", **sizes, layout=self.layout, early_loads=True
        )

    def fallback_reason(self, module: Any) -> str | None:
        taps, *others = self.weights(module)
        is_mixed = any(each.dtype not in (taps.dtype, torch.float32) for each in others)
        return "its delta net's weights differ in dtype" if is_mixed else None

    def settings(self, module: Any) -> Settings:
        return Settings()

    def tables(self, module: Any, settings: Any, rotary: Any, like: Any, positions: Any) -> Any:
        return []

    def new_state(self, sequences: int, slots: int, like: torch.Tensor) -> RecurrentState:
        return RecurrentState(like, sequences, self.taps, self.channels, *self.state_shape)

    def can_prefill(self, settings: Settings, tokens: int) -> bool:
        return True

    def project(self, launch: Launch, module: Any, x: torch.Tensor, norm: Any) -> Any:
        outputs = [projection(launch, module, x, norm) for projection in self._inputs]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, -1)

    def mix(self, launch: Launch, module: Any, x: Any, state: RecurrentState, batch: Batch) -> Any:
        held, weights = (*state.tensors, state.slots), self.weights(module)
        if batch.past is not None:
            return launch(self.kernel, x, *held, batch.past.lengths, *weights)
        places = (batch.counts, state.slots * batch.tokens, batch.counts)
        return launch(self.kernel, x, *held, *places, *weights, entry_point="prefill")

    def output(self, launch: Launch, module: Any, mixed: torch.Tensor, residual: Any) -> Any:
        return self._out(launch, module, mixed, residual)

    def weights(self, module: Any) -> list[torch.Tensor]:
        """As the kernel takes them."""
        taps, norm = (tensor(module._modules[name], "weight") for name in ("conv1d", "norm"))
        return [taps.squeeze(1), tensor(module, "A_log"), tensor(module, "dt_bias"), norm]
