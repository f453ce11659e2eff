"""The acceptance of drafted tokens in torch, and drafts of which some are right."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from kgen.families.sampling.harness import FILTERS, SamplingHarness, distribution, steps
from kgen.kit import tensors as kinds
from kgen.kit.buckets import Size
from kgen.kit.compare import EXACT, Tolerance
from kgen.kit.derived import Recipe
from kgen.kit.harness import Call, Case, Implementation
from kgen.kit.tensors import Tensors, Values


def _probabilities(empty: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Some are 0, as after a filter."""
    weights = empty.uniform_(-0.2, 1, generator=generator).clamp_min_(0)
    return weights.div_(weights.sum(-1, keepdim=True).clamp_min(1e-30))


def _uniform(empty: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    return empty.uniform_(generator=generator)


def _seldom_one(empty: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    return empty.bernoulli_(0.01, generator=generator)


class DraftsHarness(SamplingHarness):
    def probabilities(self, logits: torch.Tensor, **filters: Any) -> torch.Tensor:
        p = distribution(logits.double(), **filters)
        return (p / p.sum(-1, keepdim=True)).to(torch.promote_types(logits.dtype, torch.float32))

    def resample(self, p: Any, q: Any, drafts: Any, uniform: Any, noise: Any) -> torch.Tensor:
        is_draft = torch.arange(p.shape[-1], device=p.device) == drafts[..., None]
        excess = (p.double() - q).where(is_draft.any(-1, keepdim=True), p.double())
        scores = (excess / noise).where(excess > 0, p - 1)
        scores = scores.masked_fill(is_draft & (uniform[..., None] * q < p), math.inf)
        tokens: torch.Tensor = scores.masked_fill(p.isnan(), -math.inf).argmax(-1)
        return tokens.masked_fill(p.isnan().all(-1), -1)

    def accepted(self, drafts: torch.Tensor, choices: torch.Tensor) -> torch.Tensor:
        return (drafts == choices[:-1]).cumprod(0).sum(0)

    def usual_values(self, recipe: Recipe) -> Mapping[str, Values]:
        own: dict[str, Values] = {"p": _probabilities, "q": _probabilities, "uniform": _uniform}
        if recipe.signature.name == "accepted":
            own = dict.fromkeys(("drafts", "choices"), kinds.integers(0, 2))
        return {**super().usual_values(recipe), **own}

    def tolerance(self, recipe: Recipe) -> Tolerance:
        """A float32 score of up to 100 is off by as many units in its last place."""
        return Tolerance(noise=2.0**-17) if recipe.signature.name == "probabilities" else EXACT

    def own_cases(self, limits: Sequence[Size]) -> Iterator[Case]:
        yield from super().own_cases(limits)
        probabilities, resample, accepted = (self.recipe(7, s) for s in self.signatures[2:])
        for name, filters in FILTERS.items():
            among_equals = probabilities.but(scalars=filters, values={"logits": steps(0)})
            yield self.case(f"probabilities with {name}", among_equals, compiled=False)
        for name, values in {
            "without drafts": {"drafts": kinds.constant(-1)},
            "with a uniform of 0": {"uniform": kinds.constant(0.0)},
            "of an invalid row": {"p": kinds.constant(math.nan)},
        }.items():
            yield self.case(f"resample {name}", resample.but(values=values), compiled=False)
        even = self.recipe(24, resample.signature).but(values={"noise": kinds.constant(1.0)})
        yield self.case("the largest excess wins", even, compiled=False)
        yield self._without_excess(resample.but(values={"uniform": kinds.constant(1.0)}))
        values = {"drafts": _seldom_one, "choices": kinds.constant(0)}
        yield self.case("long runs of drafts", accepted.but(values=values, lengths={"length": 70}))

    def _without_excess(self, recipe: Recipe) -> Case:
        def prepare(implementation: Implementation, tensors: Tensors) -> Call:
            arguments = recipe.arguments(tensors)
            return self.call(implementation, recipe, tensors, arguments | {"q": arguments["p"]})

        return Case("a rejection where q equals p", prepare, EXACT, compiled=False)
