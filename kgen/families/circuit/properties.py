"""The properties of an executor beyond right values."""

import math
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import triton
from triton.runtime.interpreter import InterpreterBuilder

from kgen.families.circuit import building
from kgen.families.circuit.building import Head, Keys, input_bits
from kgen.families.circuit.edge_cases import edge_case_circuit
from kgen.families.circuit.parameters import CircuitParameters
from kgen.kit.compare import MismatchError, expect_same_bits
from kgen.kit.harness import Implementation, Promise, Reach
from kgen.kit.refusals import expect_refusal
from kgen.kit.tensors import Tensors

_BATCH = 2


class CircuitProperties:
    def __init__(self, parameters: CircuitParameters) -> None:
        self._parameters = parameters
        self._circuit = edge_case_circuit(parameters)

    def all(self) -> Iterator[Promise]:
        yield Promise("a malformed circuit is refused", self._malformed_circuits)
        yield Promise("a malformed state is refused, and changes nothing", self._malformed_states)
        yield Promise("bad arguments are refused, and change nothing", self._bad_arguments)
        if triton.knobs.runtime.interpret:
            yield Promise("a task waits for all of the level before", self._waits)
        yield Promise("a state past 2^31 elements", self._large_state, Reach.THOROUGH)

    def _malformed_circuits(self, module: Implementation, tensors: Tensors) -> None:
        sublayers = self._circuit["sublayers"]
        for number, sublayer in enumerate(sublayers[:2]):
            for name, value in sublayer.items():
                others = {key: kept for key, kept in sublayer.items() if key != name}
                for spoiled in (others, *(others | {name: bad} for bad in _spoiled(value))):
                    changed = [*sublayers[:number], spoiled]
                    arguments = {
                        "circuit": self._circuit | {"sublayers": changed},
                        "batch": _BATCH,
                        "device": tensors.device,
                    }
                    for culprit in (f"sublayer {number}", name):
                        expect_refusal(culprit, module.Executor, arguments)

    def _malformed_states(self, module: Implementation, tensors: Tensors) -> None:
        executor = module.Executor(self._circuit, _BATCH, tensors.device)
        before = executor.state_dict()
        state = {key: tensor + 1 for key, tensor in before.items()}
        for key, tensor in state.items():
            culprit = "sublayer " + key.replace(".", ": ")
            others = {name: kept for name, kept in state.items() if name != key}
            wrong = (tensor[:1], tensor[..., 1:], tensor.double(), tensor.to("meta"), None)
            for spoiled in (others, *(others | {key: bad} for bad in wrong)):
                expect_refusal(culprit, executor.load_state_dict, {"state": spoiled})
        extra = state | {"0.state": tensor}
        expect_refusal("sublayer 0: state", executor.load_state_dict, {"state": extra})
        expect_same_bits(executor.state_dict(), before, "after the refusals")

    def _bad_arguments(self, module: Implementation, tensors: Tensors) -> None:
        executor = module.Executor(self._circuit, _BATCH, tensors.device)
        xs = self._inputs(tensors, 2, _BATCH)
        active = torch.ones(_BATCH, device=tensors.device)
        executor.step(xs[0])
        before = xs.clone(), executor.state_dict()
        expect_refusal("x", executor.step, {"x": xs[1].double()})
        expect_refusal("active", executor.run, {"xs": xs, "active": active[1:]})
        for rows in ([0, _BATCH], [-1], [0.5], [True], [[0]], "all"):
            expect_refusal("rows", executor.reset, {"rows": rows})
        expect_same_bits((xs, executor.state_dict()), before, "after the refusals")

    def _waits(self, module: Implementation, tensors: Tensors) -> None:
        """The interpreter runs tasks in order, so one that would not have waited still works.

        Here each first look at a counter finds it one short, and the task must look again.
        """
        atomic, is_short = InterpreterBuilder.create_atomic_rmw, False

        def watched(builder: Any, kind: Any, pointer: Any, value: Any, *others: Any) -> Any:
            nonlocal is_short
            result, is_look = atomic(builder, kind, pointer, value, *others), not value.data.any()
            if value.data.dtype.kind == "f":  # a sum into a slot
                return result
            if is_short and not is_look:
                raise MismatchError("a task went on before the level before it had ended")
            is_short = is_look and not is_short
            result.data -= is_short
            return result

        executor = module.Executor(self._circuit, _BATCH, tensors.device)
        with mock.patch.object(InterpreterBuilder, "create_atomic_rmw", watched):
            executor.run(self._inputs(tensors, 2, _BATCH))

    def _large_state(self, module: Implementation, tensors: Tensors) -> None:
        """The same few rows over and over must give the same few results, to the very end."""
        size, period, repeats = self._parameters.head_dim, 3, 1000
        idle = min(2**31 // (period * repeats * size**2) + 1, 2048)
        padding = building.heads(size, 1, [Keys()], [Head(0, [])] * idle)
        circuit = self._circuit | {"sublayers": [padding, *self._circuit["sublayers"]]}
        few = self._inputs(tensors, 4, period)
        many = few.repeat(1, repeats, 1)
        module.Executor(circuit, period * repeats, tensors.device).run(many)
        module.Executor(circuit, period, tensors.device).run(few)
        expect_same_bits(many, few.repeat(1, repeats, 1), "repeated rows")

    def _inputs(self, tensors: Tensors, steps: int, batch: int) -> torch.Tensor:
        shape = (steps, batch, self._parameters.hidden_size)
        return tensors.input("x", shape, torch.float32, input_bits, written=True)


def _spoiled(value: Any) -> Iterator[Any]:
    """Wrong values for a field of a sublayer."""
    yield None
    if isinstance(value, tuple):
        row_ptr, index, weight = value
        yield row_ptr, index
        yield torch.cat([row_ptr, row_ptr[-1:]]), index, weight  # one row too many
        yield _with(_with(row_ptr, len(index), at=1), 0, at=2), index, weight  # it falls
        for place, part in enumerate(value):
            for bad in _spoiled(part):
                yield (*value[:place], bad, *value[place + 1 :])
    elif isinstance(value, torch.Tensor):
        yield from (value[:-1], value[None], value.tolist())
        if value.is_floating_point():
            yield from (_with(value, math.nan), _with(value.double(), 0.1))
        else:
            yield from (_with(value, -1), _with(value, 2**30), value.float())
    else:
        yield from (0, 1.5, "attention")


def _with(vector: torch.Tensor, value: float, at: int = -1) -> torch.Tensor:
    changed = vector.clone()
    changed[at] = value
    return changed
