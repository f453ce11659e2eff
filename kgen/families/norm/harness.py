"""What the norms add to the cases and properties that their signature gives."""

from collections.abc import Iterator, Mapping

import torch

from kgen.families.norm import backward
from kgen.families.norm.parameters import NormParameters
from kgen.families.norm.reference import Reference, builtin
from kgen.families.norm.tiles import BATCHES
from kgen.kit import far_rows
from kgen.kit.compare import MismatchError, Tolerance, expect_same_bits, leaves
from kgen.kit.derived import Recipe, SignatureHarness
from kgen.kit.harness import Compiled, Implementation, Promise, Reach
from kgen.kit.signature import LEADING
from kgen.kit.tensors import Tensors, sliced_groups

# How much some cases' data magnifies float32's error in the mean.
_CONDITIONS = {"offset mean": 100, "large negative values": 200}


class NormHarness(SignatureHarness):
    bench_sizes = BATCHES

    def __init__(self, parameters: NormParameters) -> None:
        super().__init__(parameters, [parameters.signature])
        # Enough rows to span several programs of any tile, and to end in a partial one.
        self.normal_size = self.value_size = max(16_384 // parameters.hidden_size, 4) + 1
        self.gradient_size = 17 * backward.stage(parameters).usual_rows + 1

    def reference(self) -> Implementation:
        return Reference(self.parameters)

    def peers(self) -> Mapping[str, Implementation]:
        return {"torch": builtin(self.parameters), "torch.compile": Compiled(self.reference())}

    def tolerance(self, recipe: Recipe) -> Tolerance:
        values, extremes = recipe.values.get("x"), self.extremes()
        condition = next((c for name, c in _CONDITIONS.items() if values is extremes[name]), 1)
        return Tolerance(noise=Tolerance.noise * (condition if self.parameters.centred else 1))

    def own_promises(self) -> Iterator[Promise]:
        yield Promise("a row's bits do not depend on its batch", self._batch_invariance)
        if not self.parameters.coerce:
            yield Promise("no memory beyond the outputs", self._memory, Reach.GPU)
        yield Promise("past 65,535 programs and 2^31 elements", self._many_rows, Reach.THOROUGH)

    def _batch_invariance(self, module: Implementation, tensors: Tensors) -> None:
        rows = 1100 if tensors.device.type == "cuda" else 6
        arguments = list(self.recipe(rows).arguments(tensors).values())
        whole = leaves(module.run(*(argument.clone() for argument in arguments)))
        for part in (slice(0, 1), slice(1, 4), slice(rows - 1, rows)):
            alone = module.run(*(a[part] if a.dim() == 2 else a for a in arguments))
            expect_same_bits(alone, [result[part] for result in whole], f"rows {part.start} on")

    def _memory(self, module: Implementation, tensors: Tensors) -> None:
        """Strided rows are used where they lie, so the peak is what the call returns."""
        layouts = dict.fromkeys(self.parameters.row_inputs, sliced_groups)
        recipe = self.recipe(1).but(lengths={LEADING: (16, 4)}, layouts=layouts)
        arguments = recipe.arguments(tensors)
        torch.cuda.reset_peak_memory_stats()
        results = module.run(**arguments)
        extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        del results
        if extra:
            raise MismatchError(f"the call held {extra} bytes that it did not return")

    def _many_rows(self, module: Implementation, tensors: Tensors) -> None:
        arguments = self.recipe(far_rows.PERIOD).arguments(tensors)
        far_rows.expect_same_to_the_end(module.run, arguments, self.parameters.row_inputs)
