"""The choice of a token in torch, and noise under which a wrong filter shows."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
import triton

from kgen.kit import far_rows
from kgen.kit import tensors as kinds
from kgen.kit.buckets import Size
from kgen.kit.compare import EXACT, Tolerance
from kgen.kit.derived import Recipe, SignatureHarness
from kgen.kit.dtypes import DType
from kgen.kit.harness import Call, Case, Implementation, Promise, Reach
from kgen.kit.refusals import expect_refusal
from kgen.kit.signature import Signature
from kgen.kit.tensors import Tensors, Values

_USUAL_FILTERS = {"temperature": 0.7, "top_k": 50, "top_p": 0.9}
FILTERS: dict[str, dict[str, float]] = {
    "no filter": {},
    "top_k": {"top_k": 37},
    "top_k of 1": {"top_k": 1},
    "top_k beyond the row": {"top_k": 2**40},
    "top_p": {"top_p": 0.6137, "temperature": 1.3},
    "top_p of 0": {"top_p": 0.0},
    "min_p": {"min_p": 0.0713, "temperature": 0.8},
    "all filters": {"temperature": 2.0, "top_k": 200, "top_p": 0.7713, "min_p": 0.01},
}
_LONGEST_INTERPRETED = 8192


def _exponential(empty: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    return empty.exponential_(generator=generator).clamp_min_(1e-30)


@functools.cache
def steps(mean: float) -> Values:
    """Many equal logits, most of them of tokens that are too unlikely to matter."""

    def values(empty: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
        return empty.normal_(mean, 3, generator=generator).round_()

    return values


def distribution(
    logits: torch.Tensor,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
) -> torch.Tensor:
    """As transformers filters it, but not yet divided by what is left after min_p."""
    scores = logits / temperature
    is_valid = scores.amax(-1, keepdim=True).isfinite()
    if 0 < top_k < scores.shape[-1]:
        scores = scores.masked_fill(scores < scores.topk(top_k).values[..., -1:], -math.inf)
    if top_p < 1:
        rising, order = scores.sort(stable=True)
        dropped = rising.softmax(-1).cumsum(-1) <= 1 - top_p
        dropped[..., -1] = False
        scores = scores.masked_fill(dropped.scatter(-1, order, dropped), -math.inf)
    p = scores.softmax(-1)
    if min_p:
        p = p.masked_fill(p < min_p * p.amax(-1, keepdim=True), 0)
    return p.where(is_valid, math.nan)


def choose(logits: torch.Tensor, noise: torch.Tensor, **filters: Any) -> torch.Tensor:
    """In the dtype of `noise`."""
    p = distribution(logits.to(noise.dtype), **filters)
    return (p / noise).argmax(-1).masked_fill(p[..., 0].isnan(), -1)


class SamplingHarness(SignatureHarness):
    bench_sizes = (1, 16, 64)
    sample_sizes = (1, 2, 5)
    normal_size, value_size, layout_size = 1, 4, 2

    def run(self, logits: torch.Tensor, noise: torch.Tensor, **filters: Any) -> torch.Tensor:
        return choose(logits, noise.double(), **filters)

    def greedy(self, logits: torch.Tensor) -> torch.Tensor:
        return logits.argmax(-1)

    def peers(self) -> Mapping[str, Implementation]:
        return {"torch": SimpleNamespace(run=choose)}

    def shrunk(self) -> Mapping[str, int]:
        return {"VOCAB": self._vocabulary} if triton.knobs.runtime.interpret else {}

    def recipe(self, size: Size, signature: Signature | None = None, shrunk: bool = True) -> Recipe:
        """Workloads have the filters that chat models ask for."""
        recipe = super().recipe(size, signature, shrunk)
        return recipe if shrunk else recipe.but(scalars=_USUAL_FILTERS)

    def usual_values(self, recipe: Recipe) -> Mapping[str, Values]:
        return {"logits": kinds.normal(scale=3.0), "noise": _exponential}

    def case(self, name: str, recipe: Recipe, **options: Any) -> Case:
        """Noise must be positive, so a negated view of it holds the opposite."""
        negative = {"noise": kinds.constant(-1.0)} if recipe.negated else {}
        return super().case(name, recipe.but(values=negative), **options)

    def extremes(self) -> Mapping[str, Values]:
        return {**super().extremes(), "no possible token": kinds.constant(-math.inf)}

    def tolerance(self, recipe: Recipe) -> Tolerance:
        return EXACT

    def own_cases(self, limits: Sequence[Size]) -> Iterator[Case]:
        base = self.recipe(3)
        forms = {
            "": base,
            " in float32": base.but(dtypes={"logits": DType.FLOAT32}),
            " among equals": base.but(values={"logits": steps(0)}),
            " among negative equals": base.but(values={"logits": steps(-40)}),
        }
        for name, filters in FILTERS.items():
            for form, recipe in forms.items():
                yield self._least_likely(f"{name}{form}", recipe.but(scalars=filters))
            yield self.case(f"a draw with {name}", base.but(scalars=filters), compiled=False)

    def own_promises(self) -> Iterator[Promise]:
        yield Promise("a filter out of range is refused", self._wrong_filters)
        if self.parameters.vocab_size >= 1024:  # or its workspaces would outgrow the logits
            yield Promise("past 2^31 elements", self._many_rows, Reach.THOROUGH)

    @property
    def _vocabulary(self) -> int:
        """With the same remainder by any block."""
        size: int = self.parameters.vocab_size
        return size if size <= _LONGEST_INTERPRETED else size % 2048 + 3 * 2048

    def _least_likely(self, name: str, recipe: Recipe) -> Case:
        """The noise makes the last token that is kept win, so no cut can be off by one."""

        def prepare(implementation: Implementation, tensors: Tensors) -> Call:
            logits = recipe.arguments(tensors)["logits"]
            scores = logits.double() / recipe.scalars.get("temperature", 1)
            places = scores.sort(stable=True).indices.argsort()  # from the least likely on
            rank = (logits.shape[-1] - places).double()
            noise = (scores - scores.amax(-1, keepdim=True)).exp() * rank**-2
            arguments = {"logits": logits, "noise": noise.float(), **recipe.scalars}
            return self.call(implementation, recipe, tensors, arguments)

        has_end = recipe.scalars and recipe.scalars.get("top_k", 0) < self._vocabulary
        return Case(name, prepare, EXACT) if has_end else self.case(name, recipe)

    def _wrong_filters(self, module: Implementation, tensors: Tensors) -> None:
        arguments = self.recipe(1, shrunk=False).arguments(tensors)
        for name in ("temperature", "top_k", "top_p", "min_p"):
            for value in (-1, *{"temperature": (0, math.nan), "top_k": ()}.get(name, (1.5,))):
                expect_refusal(name, module.run, arguments | {name: value})

    def _many_rows(self, module: Implementation, tensors: Tensors) -> None:
        arguments = self.recipe(far_rows.PERIOD, shrunk=False).arguments(tensors)
        far_rows.expect_same_to_the_end(module.run, arguments, ("logits", "noise"))
