"""What the mixers share that have a short convolution, and perhaps a state of fixed size."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch

from ..batch import Batch
from ..errors import UnsupportedError
from ..kernels import Launch
from ..linear.projection import Projection
from ..linear.sharded import Columns
from ..norm import RMSNorm
from ..parts import Binder
from ..state.recurrent import RecurrentState
from . import Mixer, Settings

Convolve = Callable[[torch.Tensor], torch.Tensor]  # from one token's inputs to its sums


class RecurrentMixer(Mixer):
    kind = "recurrent"
    projections: Sequence[str] = ("in_proj",)
    taps: int
    channels: int
    state_shape: tuple[int, ...] = ()
    kernel: str  # with the entry points `run` and `prefill`
    has_steps = False  # with `drafts`, that kernel takes several tokens of each sequence

    @abstractmethod
    def weights(self, module: Any) -> list[torch.Tensor]:
        """As the kernel takes them. The first is that of the convolution."""

    @abstractmethod
    def small(self, module: Any) -> tuple[Self, Any]:
        """For a probe: a small copy of the module, and this part as it would be bound to that."""

    @abstractmethod
    def formula(self, module: Any, x: Any, convolve: Convolve, state: Any, **options: Any) -> Any:
        """The kernel's output and the new state, for one token of each row of such a copy."""

    def prefill_options(self, module: Any, mask: torch.Tensor | None = None) -> dict[str, Any]:
        return {}

    def bind_projections(
        self, binder: Binder, groups: Any, norm: RMSNorm | None, alpha: float | None, *widths: int
    ) -> None:
        """Each of the `groups` of names shares a launch. `widths` are the kernel's x and y."""
        gathered = Columns(gathers=True)
        self._inputs = [Projection(binder, *each, norm=norm, split=gathered) for each in groups]
        self._out = Projection(binder, "out_proj", alpha=alpha, split=gathered)
        self.hidden, taps = self._inputs[0].k, self.weights(binder.module)[0]
        self.state_bytes = (
            math.prod(self.state_shape) * bool(self.state_shape) * torch.float32.itemsize
        )
        if any(each.linear.has_bias for each in self._inputs):  # which padding would then carry
            raise UnsupportedError("the input of its convolution has a bias")
        found = (sum(each.n for each in self._inputs), self._out.k, *taps.shape)
        if found != (*widths, self.channels, self.taps):
            raise UnsupportedError("its projections do not fit together in size")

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
        options = self.prefill_options(module)
        return launch(self.kernel, x, *held, *places, *weights, **options, entry_point="prefill")

    def output(self, launch: Launch, module: Any, mixed: torch.Tensor, residual: Any) -> Any:
        return self._out(launch, module, mixed, residual)
