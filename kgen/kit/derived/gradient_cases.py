"""The cases that hold a backward pass against autograd on the reference."""

import itertools
import math
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from kgen.kit import tensors as kinds
from kgen.kit.compare import named_leaves
from kgen.kit.derived.cases import ways_to_cut
from kgen.kit.derived.differentiation import Differentiation
from kgen.kit.derived.recipe import Recipe
from kgen.kit.derived.subject import Subject
from kgen.kit.harness import Call, Case, Implementation, Reach
from kgen.kit.signature import LEADING, Group, Scalar, Signature, Tensor, unprepared
from kgen.kit.tensors import Shape, Tensors

_MOST_FOR_EVERY_SUBSET = 5


class GradientCases:
    def __init__(self, subject: Subject, signature: Signature) -> None:
        self._subject, self._signature = subject, signature
        self._base = subject.recipe(subject.value_size, signature)
        self._incoming = [f"grad_{name}" for name in signature.results]

    def all(self) -> Iterator[Case]:
        is_main = self._signature is self._subject.signatures[0]
        prefix = "gradients: " if is_main else f"{self._signature.name}: gradients: "
        kinds = (self._sizes(), self._subsets(), self._values(), self._forms(), self._layouts())
        return (replace(case, name=prefix + case.name) for case in itertools.chain(*kinds))

    def case(
        self,
        name: str,
        recipe: Recipe,
        wanted: Collection[str] | None = None,
        used: Collection[int] | None = None,
        **options: Any,
    ) -> Case:
        """See `Differentiation` for `wanted` and `used`. `options` are those of `Case`."""

        def prepare(implementation: Implementation, tensors: Tensors) -> Call:
            passes = Differentiation(self._subject, recipe, implementation, tensors, wanted)
            return lambda: passes.both(used)

        plain, tolerance = (
            self._subject.case(name, recipe, **options),
            self._subject.gradient_tolerance(recipe),
        )
        return replace(plain, prepare=prepare, tolerance=tolerance)

    def _sizes(self) -> Iterator[Case]:
        subject, signature = self._subject, self._signature
        yield self.case("normal", self._base, everywhere=True)
        yield self.case("one row", subject.recipe(1, signature), compiled=False)
        many = subject.recipe(subject.gradient_size, signature)
        yield self.case("several turns", many, compiled=False)
        real = subject.recipe(subject.largest_gradient_size, signature, shrunk=False)
        yield self.case("a large batch", real, reach=Reach.GPU)
        if LEADING in signature.free_axes:
            forms = {"one dimension": (), "leading dimensions": (2, 3), "empty": (2, 0)}
            for name, leading in forms.items():
                recipe = subject.recipe(2, signature).but(lengths={LEADING: leading})
                yield self.case(name, recipe, compiled=False)

    def _subsets(self) -> Iterator[Case]:
        """Of many inputs, each is wanted alone and left out alone."""
        whole = self._subject.recipe(3, self._signature)
        names = self._inputs(whole)
        counts = (
            range(1, len(names)) if len(names) <= _MOST_FOR_EVERY_SUBSET else (1, len(names) - 1)
        )
        for count in counts:
            for wanted in itertools.combinations(names, count):
                yield self.case(
                    f"only of {' and '.join(wanted)}", whole, wanted, compiled=count == 1
                )
        for place, name in enumerate(self._signature.results if len(self._incoming) > 1 else ()):
            yield self.case(f"only from {name}", whole, used=[place], compiled=False)

        tensor = next((t for t in self._signature.tensors.values() if t.parts > 1), None)
        for parts in dict.fromkeys(
            ways_to_cut(tensor.shape(whole.lengths)[0], tensor) if tensor else ()
        ):
            cut = whole.but(parts=parts)
            yield self.case(f"parts of {parts}", cut, compiled=False)
            for part in [name for name in self._inputs(cut) if name not in names]:
                yield self.case(f"parts of {parts}: only of {part}", cut, [part], compiled=False)

    def _values(self) -> Iterator[Case]:
        first = next(iter(self._signature.tensors.values()))
        alike = [name for name, tensor in self._signature.tensors.items() if tensor == first]
        changes = {n: dict.fromkeys(alike, v) for n, v in self._subject.extremes().items()}
        for name, values in {
            "tiny": kinds.normal(scale=1e-3),
            "heavy-tailed": kinds.cauchy(scale=0.01),
            "infinite": _with_an_infinity,  # a loss scaler must be able to see it
        }.items():
            changes[f"{name} incoming"] = dict.fromkeys(self._incoming, values)
        for name, table in changes.items():
            case = self.case(name, self._base.but(values=table), compiled=False)
            is_finite = {kinds.with_non_finite, _with_an_infinity}.isdisjoint(table.values())
            yield case if is_finite else _with_infinities_as_nan(case)

    def _forms(self) -> Iterator[Case]:
        base = self._base
        for name, given in self._signature.arguments.items():
            argument = unprepared(given)
            for dtype in argument.dtypes[1:] if isinstance(argument, Tensor | Group) else ():
                yield self.case(f"{dtype} {name}", base.but(dtypes={name: dtype}))
            if isinstance(argument, Tensor) and argument.optional:
                yield self.case(f"no {name}", base.but(dtypes={name: None}))
            if isinstance(argument, Scalar) and argument.type is bool:
                other = not (argument.example if argument.default is None else argument.default)
                yield self.case(f"{name} = {other}", base.but(scalars={name: other}))
        if out := self._signature.out:
            yield self.case(out, base.but(layouts={out: kinds.contiguous}), compiled=False)
        yield self.case("negated views", base.but(negated=True), compiled=False)

    def _layouts(self) -> Iterator[Case]:
        for name, layout in {
            "strided": kinds.every_other,
            "transposed": kinds.transposed,
            "misaligned": kinds.misaligned,
            "expanded": _expanded,
        }.items():
            incoming = self._base.but(layouts=dict.fromkeys(self._incoming, layout))
            yield self.case(f"{name} incoming", incoming, compiled=False)
            if layout is not _expanded:
                inputs = self._base.but(layouts=dict.fromkeys(self._signature.arguments, layout))
                yield self.case(f"{name} inputs", inputs, compiled=layout is kinds.misaligned)

    def _inputs(self, recipe: Recipe) -> list[str]:
        arguments = recipe.arguments(Tensors("meta", fill=False))
        names = filter(self._signature.has_gradient, self._signature.arguments)
        return [leaf for name in names for leaf in named_leaves(arguments[name], name)]


def _expanded(shape: Shape) -> tuple[Shape, int]:
    """As the gradient of a sum is."""
    return (0,) * len(shape), 0


def _with_an_infinity(empty: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    empty.normal_(generator=generator).view(-1)[-1] = math.inf
    return empty


def _with_infinities_as_nan(case: Case) -> Case:
    """Which of the two a gradient has depends on how its formula is factored."""

    def merged(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.where(tensor.isfinite(), math.nan)

    def prepare(implementation: Implementation, tensors: Tensors) -> Call:
        call = case.prepare(implementation, tensors)
        if not tensors.hold_values:
            return call
        return lambda: tree_map_only(torch.Tensor, merged, call())

    return replace(case, prepare=prepare)
