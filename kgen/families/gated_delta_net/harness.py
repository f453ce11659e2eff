"""The delta rule's own traps."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
import triton

from kgen.families.gated_delta_net.parameters import DeltaNetParameters
from kgen.families.gated_delta_net.peer import Batched
from kgen.families.gated_delta_net.reference import Reference
from kgen.kit.buckets import Size
from kgen.kit.derived import Recipe
from kgen.kit.harness import Case, Implementation
from kgen.kit.recurrent.harness import RecurrentHarness, with_spikes
from kgen.kit.signature import Signature


def _one_token_repeated(empty: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Nearly, and with every b and a near 6."""
    common = torch.empty_like(empty[0]).normal_(6, 0.5, generator=generator)
    return empty.normal_(0, 0.1, generator=generator) + common


class DeltaNetHarness(RecurrentHarness):
    parameters: DeltaNetParameters
    flops = 6

    def reference(self) -> Implementation:
        return Reference(self.parameters)

    def peers(self) -> Mapping[str, Implementation]:
        return {"torch": Batched(self.parameters)}

    def shrunk(self) -> Mapping[str, int]:
        p = self.parameters
        if not triton.knobs.runtime.interpret or p.key_heads <= 2:
            return {}
        return replace(p, key_heads=2, value_heads=2 * p.group).sizes

    def recipe(self, size: Size, signature: Signature | None = None, shrunk: bool = True) -> Recipe:
        recipe = super().recipe(size, signature, shrunk)
        return self._as_steps(recipe, 3) if signature is self.parameters.steps else recipe

    def case(self, name: str, recipe: Recipe, **options: Any) -> Case:
        """A query mixes a state's rows, of which large inputs leave some at 1e-10 of the rest."""
        case = super().case(name, recipe, **options)
        is_uneven = name == "prefill: large values"
        return replace(case, tolerance=replace(case.tolerance, by_matrix=is_uneven))

    def own_cases(self, limits: Sequence[Size]) -> Iterator[Case]:
        yield from super().own_cases(limits)
        if self.parameters.drafts:
            late = self.step_of([-3, 0, 7])
            for name, recipe in (self.step_traps() | {"a late start": late}).items():
                yield self.case(f"steps: {name}", self._as_steps(recipe, 5), compiled=False)
            for batch in (1, *(limit + 1 for limit in limits if isinstance(limit, int))):
                recipe = self._as_steps(self.recipe(batch), 2)
                yield self.case(f"steps of {batch}", recipe, everywhere=True)

    def _as_steps(self, recipe: Recipe, tokens: int) -> Recipe:
        lengths = {"tokens": tokens, "ring": self.parameters.taps + tokens - 1}
        return recipe.but(signature=self.parameters.steps, lengths=lengths)

    def step_traps(self) -> dict[str, Recipe]:
        traps, spikes = super().step_traps(), with_spikes(self.parameters.group, 95.0)
        return traps | {"a large a": traps["the first tokens"].but(values={"x": spikes})}

    def prefill_traps(self) -> dict[str, Recipe]:
        traps, spikes = self.decay_traps(), with_spikes(self.parameters.group, 3e4)
        weak = traps["a weak decay"]
        traps["a large a"] = self.prefill_of([2 * self.parameters.chunk + 9], [5]).but(
            values={"x": spikes}
        )
        traps["the same key again and again"] = weak.but(values={"x": _one_token_repeated})
        return super().prefill_traps() | traps
