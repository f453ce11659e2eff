"""A harness whose inputs, cases, refusals and workloads follow from a family's signatures."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from kgen.kit.buckets import Size
from kgen.kit.derived.cases import DerivedCases
from kgen.kit.derived.gradient_cases import GradientCases
from kgen.kit.derived.gradient_properties import GradientProperties
from kgen.kit.derived.properties import DerivedProperties
from kgen.kit.derived.recipe import Recipe
from kgen.kit.derived.subject import Subject
from kgen.kit.harness import Case, Compiled, Harness, Implementation, Promise, Workload
from kgen.kit.signature import Prepared, Signature

__all__ = ["Recipe", "SignatureHarness"]


class SignatureHarness(Subject, Harness):
    """The least that a family writes is a method for each entry point: its definition in torch.

    `Subject` has what it may change about the derived cases.
    """

    bench_sizes: Sequence[Size] = (1, 64, 4096)
    _differentiates = False

    def __init__(self, parameters: Any, signatures: Sequence[Signature]) -> None:
        self.parameters, self.signatures = parameters, signatures

    def reference(self) -> Implementation:
        return self

    def peers(self) -> Mapping[str, Implementation]:
        return {"torch": self.reference(), "torch.compile": Compiled(self.reference())}

    def sample(self, size: Size) -> Case:
        return self._ordinary(self.describe(size), self.recipe(size, shrunk=False))

    def quick_sample(self) -> Case:
        return self._ordinary("sample", self.recipe(self.layout_size))

    def with_gradients(self) -> Harness | None:
        twin = copy.copy(self)
        twin._differentiates = True
        return twin if self.signatures[0].gradients else None

    @property
    def passes(self) -> int:
        """How many products a workload takes for each one of its forward pass."""
        return 3 if self._differentiates else 1

    def gradient_case(self, name: str, recipe: Recipe, **options: Any) -> Case:
        """Like `case`, and then a backward pass to every argument that has a gradient."""
        return GradientCases(self, recipe.signature).case(name, recipe, **options)

    def _ordinary(self, name: str, recipe: Recipe) -> Case:
        return (self.gradient_case if self._differentiates else self.case)(name, recipe)

    def workload(self, size: Size) -> Workload:
        recipe = self.recipe(size, shrunk=False)
        moved = recipe.signature.bytes_moved(recipe.lengths)
        if self._differentiates:
            moved += recipe.signature.bytes_moved_backward(recipe.lengths)
        return Workload(self.sample(size), moved)

    def cases(self, limits: Sequence[Size]) -> Iterator[Case]:
        arguments = (a for each in self.signatures for a in each.arguments.values())
        opaque = [argument.by for argument in arguments if isinstance(argument, Prepared)]
        for signature in self.signatures:
            if signature not in opaque:
                yield from DerivedCases(self, signature).all(limits)
            if signature.gradients:
                yield from GradientCases(self, signature).all()
        yield from self.own_cases(limits)

    def promises(self) -> Iterator[Promise]:
        for signature in self.signatures:
            yield from DerivedProperties(self, signature).all()
            if signature.gradients:
                yield from GradientProperties(self, signature).all()
        yield from self.own_promises()

    def own_cases(self, limits: Sequence[Size]) -> Iterable[Case]:
        """What the signature cannot know, such as sizes that reach each loop of the kernel."""
        return ()

    def own_promises(self) -> Iterable[Promise]:
        return ()
