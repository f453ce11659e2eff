"""What derived cases need to know of a family beyond its signatures, and how a recipe is called."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any
from unittest import mock

import torch
import triton.language as tl

from kgen.kit import tensors as kinds
from kgen.kit.buckets import Size
from kgen.kit.compare import Tolerance
from kgen.kit.derived.recipe import Recipe
from kgen.kit.harness import Call, Case, Implementation
from kgen.kit.signature import LEADING, Prepared, Scalar, Signature
from kgen.kit.tensors import Tensors, Values


class Subject:
    signatures: Sequence[Signature]
    axes: tuple[str, ...] = ()  # those that a size counts; by default, see `Signature.lengths`
    # The sizes of the first case, of those with unusual values, and of those with unusual layouts.
    normal_size: Size = 17
    value_size: Size = 5
    layout_size: Size = 4
    # Those at which a backward kernel's programs take several turns: interpreted, and on a GPU.
    gradient_size: Size = 17
    largest_gradient_size: Size = 4099

    def usual_values(self, recipe: Recipe) -> Mapping[str, Values]:
        """For any tensors that should not be standard normal."""
        return {}

    def extremes(self) -> Mapping[str, Values]:
        """A case for each, in which the first argument and any others like it have these values."""
        return {
            "tiny values": kinds.normal(scale=1e-3),
            "large values": kinds.normal(scale=3e3),
            "heavy tails": kinds.cauchy(scale=2.0),
            "offset mean": kinds.normal(mean=100.0),
            "large negative values": kinds.normal(mean=-200.0),
            "zeros": kinds.constant(0.0),
            "NaN and infinity": kinds.with_non_finite,
        }

    def tolerance(self, recipe: Recipe) -> Tolerance:
        return Tolerance()

    def gradient_tolerance(self, recipe: Recipe) -> Tolerance:
        """A weight's gradient is a float32 sum over the rows, which may come in another order."""
        usual, rows = self.tolerance(recipe), recipe.lengths.get(LEADING, ())
        assert isinstance(rows, tuple)
        return replace(usual, noise=max(usual.noise, math.sqrt(math.prod(rows)) * 2.0**-23))

    def shrunk(self) -> Mapping[str, int]:
        """Smaller lengths of fixed axes for most cases, where the real ones would take too long."""
        return {}

    def entry(
        self, implementation: Implementation, recipe: Recipe, tensors: Tensors
    ) -> Callable[..., Any]:
        """What to call. For a method, a family makes the object here."""
        function: Callable[..., Any] = getattr(implementation, recipe.signature.name)
        return function

    def describe(self, size: Size) -> str:
        if not self.axes:
            return f"{size} rows"
        sizes = size if isinstance(size, tuple) else (size,)
        return ", ".join(f"{axis} = {n}" for axis, n in zip(self.axes, sizes, strict=True))

    def recipe(self, size: Size, signature: Signature | None = None, shrunk: bool = True) -> Recipe:
        """An ordinary call, of the first entry point unless another is named."""
        signature = signature or self.signatures[0]
        has_axes = set(self.axes) <= set(signature.free_axes)
        sizes = size if isinstance(size, tuple) else (size,) * max(len(self.axes), 1)
        lengths = signature.lengths(sizes, self.axes) if has_axes else signature.lengths(sizes[0])
        recipe = Recipe(signature, {**lengths, **(self.shrunk() if shrunk else {})})
        return recipe.but(values=self.usual_values(recipe))

    def case(self, name: str, recipe: Recipe, **options: Any) -> Case:
        """`options` are those of `Case`."""

        def prepare(implementation: Implementation, tensors: Tensors) -> Call:
            return self.call(implementation, recipe, tensors, recipe.arguments(tensors))

        if sizes := changed_sizes(recipe):
            name += ", at " + " and ".join(f"{axis} = {size}" for axis, size in sizes.items())
        options["since"] = max(options.get("since", 1), recipe.signature.since)
        return Case(name, prepare, self.tolerance(recipe), **options)

    def call(
        self,
        implementation: Implementation,
        recipe: Recipe,
        tensors: Tensors,
        arguments: Mapping[str, Any],
    ) -> Call:
        """Nothing stands between an ordinary call and its entry point, since it may be timed."""
        signature, function = recipe.signature, self.entry(implementation, recipe, tensors)
        positional, keywords = [], {}
        for name, value in arguments.items():
            argument = signature.arguments.get(name)
            if isinstance(argument, Prepared) and recipe.prepared:
                value = getattr(implementation, argument.by.name, lambda same: same)(value)
            if argument is None or (isinstance(argument, Scalar) and argument.default is not None):
                keywords[name] = value
            else:
                positional.append(value)
        if not isinstance(implementation, ModuleType):
            if recipe.parts or signature.out in keywords:
                function = partial(_in_plain_form, function, signature)
        elif sizes := changed_sizes(recipe):
            function = resized(implementation, sizes)(function)
        return partial(function, *positional, **keywords)


@contextmanager
def resized(module: ModuleType, sizes: Mapping[str, int]) -> Iterator[None]:
    """Give a generated module's fixed axes these lengths."""
    with ExitStack() as stack:
        for name, size in sizes.items():
            stack.enter_context(mock.patch.object(module, name, tl.constexpr(size)))
        yield


def changed_sizes(recipe: Recipe) -> dict[str, Any]:
    fixed = recipe.signature.sizes
    return {name: recipe.lengths[name] for name in fixed if recipe.lengths[name] != fixed[name]}


def _in_plain_form(
    definition: Callable[..., Any], signature: Signature, *arguments: Any, **keywords: Any
) -> Any:
    """A definition need not know of parts or of `out`."""
    out = keywords.pop(signature.out or "", None)
    results = definition(*(torch.cat(a) if type(a) is tuple else a for a in arguments), **keywords)
    if out is None:
        return results
    if isinstance(results, torch.Tensor):
        return out.copy_(results)
    return out.copy_(results[0]), *results[1:]
