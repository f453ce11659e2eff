"""The properties of a matrix product beyond right values and what its signature says."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from operator import itemgetter
from typing import Any

import torch

from kgen.families.gemm.parameters import Product
from kgen.families.gemm.stage import GemmStage
from kgen.kit.buckets import sizes_around
from kgen.kit.compare import MismatchError, expect_same_bits
from kgen.kit.derived import SignatureHarness
from kgen.kit.harness import Implementation, Promise, Reach
from kgen.kit.tensors import Tensors, misaligned, padded_rows

_MOST_WORKSPACE = 64 * 2**20
_AROUND_LIMITS = sizes_around([bucket.limit for bucket in GemmStage.buckets])
_MANY_ELEMENTS = 2**31
_SIZES = [1, *_AROUND_LIMITS, 1600, 2053, 4400]


class GemmProperties:
    def __init__(self, parameters: Product, harness: SignatureHarness, alike_from: int = 1) -> None:
        """A row is rounded in one way in all batches of `alike_from` rows or more."""
        self._parameters, self._harness, self._alike_from = parameters, harness, alike_from

    def all(self, bounds_workspace: bool, batch_invariant: bool) -> Iterator[Promise]:
        if bounds_workspace:
            yield Promise("the workspace stays under 64 MiB", self._workspace, Reach.GPU)
        if batch_invariant:
            # This rests on the order in which tensor cores add, which the interpreter lacks.
            yield Promise("a row's bits do not depend on its batch", self._invariance, Reach.GPU)
        yield Promise("two graphs replay at once", self._two_graphs, Reach.THOROUGH)
        yield Promise("each call sees the one before it", self._chain, Reach.THOROUGH)
        yield Promise("past 2^31 elements", self._many_rows, Reach.THOROUGH)

    def _make(self, tensors: Tensors, rows: int, **changes: Any) -> dict[str, torch.Tensor]:
        return self._harness.recipe(rows).but(**changes).arguments(tensors)

    def _workspace(self, module: Implementation, tensors: Tensors) -> None:
        for rows in _SIZES:
            arguments = self._make(tensors, rows)
            torch.cuda.reset_peak_memory_stats()
            result = module.run(**arguments)
            extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
            del result
            if extra >= _MOST_WORKSPACE:
                raise MismatchError(f"a call of {rows} rows held {extra:,} bytes")

    def _invariance(self, module: Implementation, tensors: Tensors) -> None:
        """Batches are cut from the end, so a row also changes its place in the tile."""
        total = max(_SIZES) + 100
        arguments = self._make(tensors, total)
        whole = module.run(**arguments)
        for rows in _SIZES:
            last = _with_rows(arguments, itemgetter(slice(total - rows, total)))
            expect_same_bits(module.run(**last), whole[-rows:], f"the last {rows} rows")
        for layout in (padded_rows, misaligned):
            moved = self._make(tensors, total, layouts={"A": layout})
            expect_same_bits(module.run(**moved), whole, f"A with {layout.__name__}")

    def _two_graphs(self, module: Implementation, tensors: Tensors) -> None:
        """Graphs that were captured on one stream must not share a workspace."""
        for rows in (1, 150, 2053, 4400):
            calls = [self._make(Tensors("cuda", tensors.seed + i), rows) for i in range(2)]
            graphs, results = [torch.cuda.CUDAGraph() for _ in calls], []
            expected = [[module.run(**arguments)] * 8 for arguments in calls]
            for graph, arguments in zip(graphs, calls, strict=True):
                with torch.cuda.graph(graph):
                    results.append([module.run(**arguments) for _ in range(8)])
            for graph in graphs:
                with torch.cuda.stream(torch.cuda.Stream()):
                    torch.cuda._sleep(10**6)
                    graph.replay()
            torch.cuda.synchronize()
            expect_same_bits(results, expected, f"{rows} rows")

    def _chain(self, module: Implementation, tensors: Tensors) -> None:
        """A kernel that starts early must still wait for the kernel that writes its input."""
        p = self._parameters

        def chain(arguments: dict[str, torch.Tensor], pause: Callable[[], None]) -> torch.Tensor:
            buffers = arguments["A"].new_ones(4, len(arguments["A"]), max(p.k, p.columns))
            for source, sink in pairwise(buffers):
                module.run(**arguments | {"A": source[:, : p.k]}, out=sink[:, : p.columns])
                pause()
            return buffers

        for rows in (1, 50, 150, 2053, 4400):
            arguments = self._make(tensors, rows)
            expected, graph = chain(arguments, torch.cuda.synchronize), torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                result = chain(arguments, lambda: None)
            graph.replay()
            expect_same_bits(result, expected, f"{rows} rows")

    def _many_rows(self, module: Implementation, tensors: Tensors) -> None:
        """The same few rows over and over must give the same few results, to the very end."""
        p, period = self._parameters, 7
        repeats = min(_MANY_ELEMENTS // max(p.k, p.columns), 2**30 - 512) // period + 64
        few = self._make(tensors, period)
        results = module.run(**_with_rows(few, lambda rows: rows.repeat(repeats, 1)))
        lowest, highest = results.view(repeats, period, -1).aminmax(dim=0)
        del results
        torch.cuda.empty_cache()
        # Other tiles add in another order, so the last bits may differ.
        enough = -(-self._alike_from // period)
        expected = module.run(**_with_rows(few, lambda rows: rows.repeat(enough, 1)))[:period]
        worst = torch.maximum(highest - expected, expected - lowest).max()
        eps = max(torch.finfo(expected.dtype).eps, 1e-4)
        if not worst <= 2 * eps * expected.abs().max():
            raise MismatchError("a row far into the batch differs from the same row in a small one")


def _with_rows(
    arguments: dict[str, torch.Tensor], change: Callable[[torch.Tensor], torch.Tensor]
) -> dict[str, torch.Tensor]:
    return {name: change(t) if name in ("A", "residual") else t for name, t in arguments.items()}
