"""The cases and workloads of the circuit."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from kgen.families.circuit.building import Fields, count_weights, input_bits
from kgen.families.circuit.edge_cases import edge_case_circuit, hollow_circuit
from kgen.families.circuit.parameters import CircuitParameters
from kgen.families.circuit.properties import CircuitProperties
from kgen.families.circuit.reference import Reference
from kgen.families.circuit.signatures import signatures
from kgen.families.circuit.tiles import BATCHES
from kgen.families.circuit.workload import random_circuit
from kgen.kit import tensors as values
from kgen.kit.compare import EXACT, Tolerance
from kgen.kit.derived import Recipe, SignatureHarness
from kgen.kit.derived.cases import DerivedCases
from kgen.kit.harness import Call, Case, Implementation, Promise, Reach, Workload
from kgen.kit.tensors import Layout, Tensors, Values, contiguous


class CircuitHarness(SignatureHarness):
    bench_sizes = BATCHES
    sample_sizes = (1, 7, 64)
    layout_size = 2

    def __init__(self, parameters: CircuitParameters) -> None:
        super().__init__(parameters, signatures(parameters))
        self._circuit = edge_case_circuit(parameters)

    def reference(self) -> Implementation:
        return Reference(self.parameters)

    def peers(self) -> Mapping[str, Implementation]:
        return {"torch": self.reference()}

    def usual_values(self, recipe: Recipe) -> Mapping[str, Values]:
        return {"x": input_bits, "xs": input_bits, "active": _mostly_active}

    def tolerance(self, recipe: Recipe) -> Tolerance:
        return EXACT

    def entry(
        self, implementation: Implementation, recipe: Recipe, tensors: Tensors
    ) -> Callable[..., Any]:
        executor = implementation.Executor(self._circuit, recipe.lengths["batch"], tensors.device)
        method = getattr(executor, recipe.signature.name)
        return lambda *arguments: (method(*arguments), executor.state_dict())

    def sample(self, size: int) -> Case:
        """Each call starts from the inputs again: sums of its own results would not be exact."""

        def prepare(implementation: Implementation, tensors: Tensors) -> Call:
            executor = implementation.Executor(self._circuit, size, tensors.device)
            shape = (4, size, self.parameters.hidden_size)
            start = tensors.input("start", shape, torch.float32, input_bits)
            xs = tensors.output("xs", shape, torch.float32)
            active = tensors.input("active", (4, size), torch.int32, _mostly_active)
            return lambda: (executor.run(xs.copy_(start), active), executor.state_dict())

        return Case(f"batch {size}", prepare, EXACT)

    def workload(self, size: int) -> Workload:
        circuit = random_circuit(self.parameters)

        def prepare(implementation: Implementation, tensors: Tensors) -> Call:
            executor = implementation.Executor(circuit, size, tensors.device)
            active = tensors.input("active", (size,), torch.int32, values.constant(1))
            return partial(executor.step, self._inputs(tensors, size), active)

        bytes_moved = 8 * count_weights(circuit) + 8 * size * self.parameters.hidden_size
        return Workload(Case(f"batch {size}", prepare, EXACT), bytes_moved, cold=False)

    def cases(self, limits: Sequence[int]) -> Iterator[Case]:
        sizes = [*limits, limits[-1] + 1] if limits else [1]
        for size in sizes:
            batch = 2 if size == 1 else 5  # several blocks of rows, or a partial one
            yield self._case(f"the tile of batch {size}", 2, batch, as_size=size, everywhere=True)
        yield self._case("rows that halt and resume", self.parameters.lags + 7, 2)
        yield self._case("50 steps", 50, 37, reach=Reach.GPU)
        yield self._case("no steps", 0, 2)
        yield self._case("no rows", 2, 0)
        yield self._case("hollow sublayers", 2, 2, hollow_circuit(self.parameters))
        yield self._case("NaN and infinity", 2, 4, inputs=_with_non_finite)
        # Only the edge-case circuit's own sizes and values keep its arithmetic exact.
        step, run = (DerivedCases(self, signature) for signature in self.signatures)
        yield from (*step.layouts(), *run.forms(), *run.layouts())
        yield Case("single steps with every kind of mask", self._single_steps, EXACT)
        yield Case("saved, restored and reset", self._saved_and_reset, EXACT)

        for size in sorted({*BATCHES, *(limit + 1 for limit in limits)}):
            yield Case(f"full size, batch {size}", partial(self._full_size, size), EXACT, Reach.GPU)

    def own_promises(self) -> Iterator[Promise]:
        return CircuitProperties(self.parameters).all()

    def _case(
        self,
        name: str,
        steps: int,
        batch: int,
        circuit: Fields | None = None,
        inputs: Values = input_bits,
        **options: Any,
    ) -> Case:
        def prepare(implementation: Implementation, tensors: Tensors) -> Call:
            executor = implementation.Executor(circuit or self._circuit, batch, tensors.device)
            xs = self._inputs(tensors, steps, batch, inputs=inputs)
            active = tensors.input("active", (steps, batch), torch.int32, _mostly_active)
            return lambda: (executor.run(xs, active), executor.state_dict())

        return Case(name, prepare, EXACT, **options)

    def _full_size(self, batch: int, implementation: Implementation, tensors: Tensors) -> Call:
        case = self._case("", 50, batch, random_circuit(self.parameters))
        return case.prepare(implementation, tensors)

    def _single_steps(self, implementation: Implementation, tensors: Tensors) -> Call:
        executor = implementation.Executor(self._circuit, 2, tensors.device)
        xs = self._inputs(tensors, 5, 2, layout=values.padded_rows)
        flags = ([True, False], [0, 2**40], [0.5, -0.0], [0, 0])
        masks = [None, *(torch.tensor(pair, device=tensors.device) for pair in flags)]
        return lambda: ([*map(executor.step, xs, masks)], executor.state_dict())

    def _saved_and_reset(self, implementation: Implementation, tensors: Tensors) -> Call:
        first, second = (
            implementation.Executor(self._circuit, 3, tensors.device) for _ in range(2)
        )
        xs = self._inputs(tensors, 4, 3)

        def call() -> Any:
            first.run(xs[:2])
            saved = first.state_dict()
            first.reset()
            second.load_state_dict({name: tensor.cpu() for name, tensor in saved.items()})
            second.reset([1])
            second.run(xs[2:])
            ran = second.state_dict()
            second.reset(torch.tensor([False, False, True], device=tensors.device))
            return saved, first.state_dict(), ran, second.state_dict()

        return call

    def _inputs(
        self,
        tensors: Tensors,
        *leading: int,
        inputs: Values = input_bits,
        layout: Layout = contiguous,
    ) -> torch.Tensor:
        shape = (*leading, self.parameters.hidden_size)
        return tensors.input("x", shape, torch.float32, inputs, layout, written=True)


def _mostly_active(empty: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    return empty.bernoulli_(0.7, generator=generator)


def _with_non_finite(empty: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """In the last dim, which the edge-case circuit reads and writes, of two rows' first step."""
    input_bits(empty, generator)
    empty[0, 1, -1], empty[0, 2, -1] = math.nan, math.inf
    return empty
