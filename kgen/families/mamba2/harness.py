"""Mamba-2's own traps."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
import triton

from kgen.families.mamba2.parameters import MambaParameters
from kgen.families.mamba2.reference import Reference, scan
from kgen.kit import tensors as kinds
from kgen.kit.derived import Recipe
from kgen.kit.harness import Implementation
from kgen.kit.recurrent.harness import RecurrentHarness, with_spikes
from kgen.kit.tensors import Values


class Builtin:
    """The scan alone, in torch, on sequences of one length. It is the least that a peer must do."""

    def __init__(self, parameters: MambaParameters) -> None:
        self._parameters = parameters

    def run(self, x: Any, _: Any, states: Any, slots: Any, *others: Any) -> Any:
        p, rows = self._parameters, x.unflatten(0, (len(slots), -1)).transpose(0, 1).float()
        _, values, groups, dt = rows.tensor_split([p.inner, 2 * p.inner, -p.heads], 2)
        B, C = groups.unflatten(2, (-1, p.state_size)).chunk(2, 2)
        B, C = (each.repeat_interleave(p.heads // p.groups, 2) for each in (B, C))
        dt = F.softplus(dt)[..., None]
        tokens = (values.unflatten(2, (p.heads, -1)), B, C, dt, -dt)
        state = states[: len(slots), 0].flatten(0, 1)
        return scan(state, tuple(each.flatten(1, 2) for each in tokens), 256, torch.Tensor.float)

    prefill = run


class MambaHarness(RecurrentHarness):
    parameters: MambaParameters
    flops = 4

    def reference(self) -> Implementation:
        return Reference(self.parameters)

    def peers(self) -> Mapping[str, Implementation]:
        return {"torch, the scan alone": Builtin(self.parameters)}

    def shrunk(self) -> Mapping[str, int]:
        p = self.parameters
        if not triton.knobs.runtime.interpret or p.groups <= 2 or p.norm_groups != p.groups:
            return {}
        return replace(p, heads=2 * p.heads // p.groups, groups=2, norm_groups=2).sizes

    def extremes(self) -> Mapping[str, Values]:
        """The state is a product of three of these, and float16 must hold it."""
        large = {"large values": kinds.normal(scale=5.0), "offset mean": kinds.normal(mean=1.0)}
        return {**super().extremes(), **large}

    def step_traps(self) -> dict[str, Recipe]:
        traps = super().step_traps()
        spiked = traps["the first tokens"].but(values={"x": with_spikes(1, 95.0)})
        return traps | {"a large time step": spiked}

    def prefill_traps(self) -> dict[str, Recipe]:
        traps, short = super().prefill_traps() | self.decay_traps(), self.prefill_of([20], [3])
        traps["a large time step"] = short.but(values={"x": with_spikes(1, 95.0)})
        traps["limits on the time step"] = short.but(scalars={"dt_min": 0.4, "dt_max": 0.9})
        return traps

    def prefill_of(self, *arguments: Any, **keywords: Any) -> Recipe:
        """Those that are timed have no mask."""
        recipe = super().prefill_of(*arguments, **keywords)
        return recipe if keywords.get("shrunk", True) else recipe.but(dtypes={"mask": None})
