"""The properties that every file needs in a server: graphs, streams, torch.compile.

Each runs the family's sample case in some unusual way, and expects the bits of the usual way.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

import torch
from triton.runtime.jit import JITFunction

from kgen.kit.buckets import Size, sizes_around
from kgen.kit.compare import MismatchError, expect_same_bits, leaves
from kgen.kit.harness import Call, Case, Harness, Implementation, Promise, Reach
from kgen.kit.tensors import Tensors
from kgen.verify import cases, operators

Expect = Callable[[Case, int], cases.Expected]  # the reference's results, given a seed


class Contract:
    def __init__(self, harness: Harness, limits: Sequence[Size], expect: Expect) -> None:
        self._harness, self._limits, self._expect = harness, limits, expect
        self._small, self._middle, self._large = harness.sample_sizes

    def promises(self) -> Iterator[Promise]:
        """Each expects a module that has never been called."""
        yield Promise("changed inputs and weights are used", self._no_hidden_cache)
        yield Promise("each operator does what it declares", self._operators)
        yield Promise("the same input gives the same bits", self._determinism, Reach.GPU)
        yield Promise("nothing compiles after warmup", self._warmup, Reach.THOROUGH)
        yield Promise("a CUDA graph survives other calls", self._cuda_graph, Reach.THOROUGH)
        yield Promise("a new thread's first work", self._new_thread, Reach.GPU, since=2)
        yield Promise("two threads on two streams", self._streams, Reach.THOROUGH)
        yield Promise("the first call under torch.compile", self._torch_compile, Reach.THOROUGH)
        if training := self._harness.with_gradients():
            both = Contract(training, self._limits, self._expect)
            for name, check, reach in (
                ("changed inputs and weights are used", both._no_hidden_cache, Reach.ANYWHERE),
                ("each operator does what it declares", both._operators, Reach.ANYWHERE),
                ("the same input gives the same bits", both._determinism, Reach.GPU),
                ("two threads on two streams", both._streams, Reach.THOROUGH),
            ):
                yield Promise(f"gradients: {name}", check, reach)

    def _prepare(self, module: Implementation, size: Size, seed: int) -> tuple[Call, Tensors]:
        tensors = Tensors("cuda", seed)
        return self._harness.sample(size).prepare(module, tensors), tensors

    def _fresh(self, module: Implementation, size: Size, seed: int) -> Any:
        return self._prepare(module, size, seed)[0]()

    def _check(self, case: Case, module: Implementation, tensors: Tensors) -> None:
        expected = self._expect(case, tensors.seed)
        cases.check(case, module, expected, tensors.device.type, tensors.seed, tensors)

    def _no_hidden_cache(self, module: Implementation, tensors: Tensors) -> None:
        """A cache keyed on a tensor's address would serve the first call's values to the second."""
        case = self._harness.quick_sample()
        case.prepare(module, tensors)()
        tensors.refill(tensors.seed + 1)
        self._check(case, module, tensors)

    def _operators(self, module: Implementation, given: Tensors) -> None:
        named = {case.name.split(",")[0]: case for case in self._harness.cases(self._limits)}
        for case in (self._harness.quick_sample(), *(named[n] for n in named if n == "out")):
            self._check(
                operators.through_operators(case), module, Tensors(given.device, given.seed)
            )

    def _determinism(self, module: Implementation, given: Tensors) -> None:
        expected = self._fresh(module, self._large, given.seed)
        for repeat in range(self._harness.repeats):
            expect_same_bits(
                self._fresh(module, self._large, given.seed), expected, f"call {repeat}"
            )

    def _warmup(self, module: Implementation, given: Tensors) -> None:
        module.warmup("cuda")
        for size in dict.fromkeys([*self._harness.sample_sizes, *sizes_around(self._limits)]):
            call, _ = self._prepare(module, size, given.seed)
            error = MismatchError(f"a call of size {size} compiled a kernel")
            with mock.patch.object(JITFunction, "_do_compile", side_effect=error):
                call()

    def _cuda_graph(self, module: Implementation, given: Tensors) -> None:
        self._fresh(module, self._small, given.seed)
        call, tensors = self._prepare(module, self._middle, given.seed)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = call()
        self._fresh(module, self._large, given.seed)
        # Anything that the graph uses but does not own is handed out again here, and overwritten.
        litter = [torch.full((2**power,), -1, device="cuda") for power in range(4, 24)]
        tensors.refill(given.seed + 1)
        graph.replay()
        expect_same_bits(results, self._fresh(module, self._middle, given.seed + 1), "replay")
        if not all(bool((tensor == -1).all()) for tensor in litter):
            raise MismatchError("the replay wrote to memory that it no longer owns")

    def _new_thread(self, module: Implementation, given: Tensors) -> None:
        """Its memory comes from torch's cache, so nothing else has given it a CUDA context."""
        expected = self._fresh(module, self._large, given.seed)
        for _turn in range(2):
            call, _ = self._prepare(module, self._large, given.seed)
            with ThreadPoolExecutor(1) as pool:
                expect_same_bits(pool.submit(call).result(), expected, "in a new thread")

    def _streams(self, module: Implementation, given: Tensors) -> None:
        def serve(seed: int) -> list[torch.Tensor]:
            with torch.cuda.stream(torch.cuda.Stream()):
                call, tensors = self._prepare(module, self._large, seed)
                torch.cuda.synchronize()
                # A launch on any other stream would overtake the new values.
                torch.cuda._sleep(10**8)
                tensors.refill(seed + 2)
                results = [leaf.clone() for _ in range(8) for leaf in leaves(call())]
                torch.cuda.current_stream().synchronize()
                return results

        seeds = (given.seed, given.seed + 1)
        one_by_one = list(map(serve, seeds))
        first = leaves(self._fresh(module, self._large, given.seed + 2))
        expect_same_bits(one_by_one[0][: len(first)], first, "on a side stream")
        with ThreadPoolExecutor(2) as pool:
            expect_same_bits(list(pool.map(serve, seeds)), one_by_one, "at once")

    def _torch_compile(self, module: Implementation, given: Tensors) -> None:
        torch.compiler.reset()
        compiled = torch.compile(lambda call: call(), fullgraph=True, dynamic=True)
        for size in self._harness.sample_sizes:
            call, tensors = self._prepare(module, size, given.seed)
            got = compiled(call), [made.guarded.tensor for made in tensors.made.values()]
            call, tensors = self._prepare(module, size, given.seed)
            expected = call(), [made.guarded.tensor for made in tensors.made.values()]
            expect_same_bits(got, expected, f"size {size}")
