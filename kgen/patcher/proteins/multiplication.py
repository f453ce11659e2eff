"""The triangle multiplicative update."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from .module import Call, Options, PairModule, Plan
from .probing import Effect, Form, Layers, Place, layers_of

_IN_PLACE, _ADD = "inplace_safe", "_add_with_inplace"
_SIDES = ("left_proj", "right_proj", "left_gate", "right_gate")
_EQUATIONS = {"outgoing": "bikh,bjkh->bijh", "incoming": "bkih,bkjh->bijh"}


class Multiplication(PairModule):
    family = "trimul"
    flags, chunks = (_IN_PLACE, _ADD), ("_inplace_chunk_size",)
    back_ends = (
        "use_kernels",
        "use_cueq_triangle_kernels",
        "use_triton_triangle_kernels",
        "use_cuequivariance_multiplicative_update",
        "triangle_multiplicative",
    )

    @staticmethod
    def forms(module: nn.Module) -> Iterator[Form]:
        norms, linears = layers_of(module)
        if len(norms) != 2 or not 4 <= len(linears) <= 6:
            return
        for (norm, out_norm), (to_out, out_gate) in itertools.product(
            itertools.permutations(norms), itertools.permutations(linears, 2)
        ):
            dim, hidden = norms[norm], norms[out_norm]
            halves: dict[Any, list[Any]] = {(hidden, dim): [None], (2 * hidden, dim): [0, 1]}
            others = [path for path in linears if path not in (to_out, out_gate)]
            blocks = [
                Place(path, half) for path in others for half in halves.get(linears[path], [0] * 5)
            ]
            if linears[to_out] != (dim, hidden) or len(blocks) != len(_SIDES):
                continue
            gates = {"output": (dim, dim), "hidden": (hidden, dim)}
            fixed = {"norm": norm, "to_out_norm": out_norm, "to_out": to_out, "out_gate": out_gate}
            places = {name: Place(path) for name, path in fixed.items()}
            for sides, direction, gate in itertools.product(
                itertools.permutations(blocks), _EQUATIONS, gates
            ):
                if linears[out_gate] == gates[gate]:
                    chosen = {
                        "dim": dim,
                        "hidden_dim": hidden,
                        "direction": direction,
                        "gate": gate,
                    }
                    yield Form(places | dict(zip(_SIDES, sides, strict=True)), chosen)

    @staticmethod
    def definition(layers: Layers, x: torch.Tensor, mask: Any) -> torch.Tensor:
        z, chosen = layers.norm(x, "norm"), layers.form.parameters
        a, b = (
            layers.linear(z, f"{side}_proj")
            * layers.linear(z, f"{side}_gate").sigmoid()
            * mask[..., None]
            for side in ("left", "right")
        )
        t = layers.norm(torch.einsum(_EQUATIONS[chosen["direction"]], a, b), "to_out_norm")
        gate = layers.linear(z, "out_gate").sigmoid()
        if chosen["gate"] == "hidden":
            return layers.linear(t * gate, "to_out")
        return layers.linear(t, "to_out") * gate

    def launch(self, call: Call, x: torch.Tensor) -> Any:
        kernel, effect = call.kernel, call.effect
        if kernel.format < 2:
            update = kernel.run(x, call.mask, call.weights, **self._keywords(call))
            if effect.in_place:
                return x.add_(update) if effect.adds else x.copy_(update)
            return x + update if effect.adds else update
        if effect.in_place and kernel.module is not None:
            return kernel.module.run_in_place(x, call.mask, call.weights, add=effect.adds)
        return super().launch(call, x)

    def _keywords(self, call: Call) -> Options:
        """Only a call that would have worked in place is short of memory."""
        return {"low_memory": call.effect.in_place}

    def _plan_of(self, options: Options) -> Plan | None:
        """A probe cannot count on cuEquivariance, with which no project works in place."""
        if options.get(_IN_PLACE) is not True:
            return super()._plan_of(options)
        if options.get("use_kernels") or options.get("use_cuequivariance_multiplicative_update"):
            return None
        plain = super()._plan_of({**options, _IN_PLACE: False, _ADD: False})
        if options.get("use_cueq_triangle_kernels"):  # OpenFold3 then ignores both flags
            return plain
        is_square = self._parameters["dim"] == self._parameters["hidden_dim"]
        if options.get("triangle_multiplicative") == "cuequivariance" and is_square:  # Protenix
            added = Effect(adds=True, in_place=False, like_input=True)
            return plain._replace(effect=added) if plain and options[_ADD] else plain
        return super()._plan_of(options)
