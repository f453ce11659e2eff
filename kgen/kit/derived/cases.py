"""The cases that one signature calls for: of sizes, values, forms and layouts."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from kgen.kit import tensors as kinds
from kgen.kit.buckets import Size, sizes_around
from kgen.kit.derived.recipe import Recipe
from kgen.kit.derived.subject import Subject
from kgen.kit.dtypes import DType
from kgen.kit.harness import Call, Case, Implementation
from kgen.kit.signature import LEADING, Group, Prepared, Scalar, Signature, Tensor, unprepared
from kgen.kit.tensors import Layout, Tensors

_STRIDED = (kinds.padded_rows, kinds.transposed, kinds.every_other)


class DerivedCases:
    def __init__(self, subject: Subject, signature: Signature) -> None:
        self._subject, self._signature = subject, signature
        self._is_main = signature is subject.signatures[0]
        self._base = subject.recipe(subject.layout_size, signature)
        self._tensors = dict(signature.tensors)  # those that the caller lays out
        if signature.out:
            self._tensors[signature.out] = signature.results[signature.out]
        self._groups = [
            n for n, a in signature.arguments.items() if isinstance(a, Group | Prepared)
        ]

    def all(self, limits: Sequence[Size]) -> Iterator[Case]:
        return itertools.chain(
            self.sizes(limits), self.values(), self.forms(), self.layouts(), self.sharing()
        )

    def sizes(self, limits: Sequence[Size]) -> Iterator[Case]:
        subject, signature = self._subject, self._signature
        normal = subject.recipe(subject.normal_size, signature, shrunk=False)
        yield self._case("normal", normal, everywhere=True)
        yield self._case("one row", subject.recipe(1, signature))
        small = subject.recipe(2, signature)
        if LEADING in signature.free_axes:
            for name, leading in {
                "one dimension": (),
                "leading dimensions": (2, 3),
                "empty": (0,),
                "empty inner dimension": (2, 0),
            }.items():
                yield self._case(name, small.but(lengths={LEADING: leading}))
        indexed = {tensor.indexes for tensor in signature.tensors.values()}
        for axis in signature.free_axes:
            if axis != LEADING and axis not in indexed:
                yield self._case(f"empty {axis}", small.but(lengths={axis: 0}))
        for size in sizes_around(limits) if self._is_main else ():
            name, ends_a_later_bucket = subject.describe(size), size in limits[1:]
            yield self._case(name, subject.recipe(size), everywhere=True, extra=ends_a_later_bucket)

    def values(self) -> Iterator[Case]:
        first = next(iter(self._signature.tensors.values()))
        alike = [name for name, tensor in self._signature.tensors.items() if tensor == first]
        base = self._subject.recipe(self._subject.value_size, self._signature)
        if isinstance(first.dtypes[0], DType):
            for name, values in self._subject.extremes().items():
                yield self._case(name, base.but(values=dict.fromkeys(alike, values)))

    def forms(self) -> Iterator[Case]:
        base = self._base
        for name, given in self._signature.arguments.items():
            argument = unprepared(given)
            if isinstance(given, Prepared):
                yield self._case(f"{name} from {given.by.name}", base.but(prepared=True))
            if isinstance(argument, Tensor | Group):
                for dtype in argument.dtypes[1:]:
                    yield self._case(f"{dtype} {name}", base.but(dtypes={name: dtype}))
            if isinstance(argument, Scalar) and argument.type is bool:
                other = not (argument.example if argument.default is None else argument.default)
                flipped = base.but(scalars={name: other})
                yield self._case(f"{name} = {other}", flipped, since=argument.since)
            if isinstance(argument, Scalar) and argument.omittable:
                yield self._case(f"no {name}", base.but(scalars={name: None}))
            if isinstance(argument, Tensor):
                if argument.optional:
                    yield self._case(f"no {name}", base.but(dtypes={name: None}))
                for index in range(1, len(argument.shapes)):
                    yield self._case(
                        f"{name}, shape {index + 1}", base.but(alternatives={name: index})
                    )
        yield self._case("negated views", base.but(negated=True), since=2, compiled=False)
        yield from self._parts()

    def layouts(self) -> Iterator[Case]:
        """Each argument's on its own, and then all at once with no two neighbours alike."""
        base, names = self._base, [*self._tensors, *self._groups]
        if out := self._signature.out:
            yield self._case(out, self._laid_out(base, {out: kinds.contiguous}))
        for name in names if len(names) > 1 else ():
            alone = {"strided": self._strided(name, 0), "misaligned": kinds.misaligned}
            for word, layout in alone.items():
                yield self._case(
                    f"{word} {name}", self._laid_out(base, {name: layout}), compiled=False
                )
        for turn, layout in enumerate(_STRIDED):
            mixed = {name: self._strided(name, turn + index) for index, name in enumerate(names)}
            yield self._case(layout.__name__.replace("_", " "), self._laid_out(base, mixed))
        yield self._case("misaligned", self._laid_out(base, dict.fromkeys(names, kinds.misaligned)))

        shaped = {n: t for n, t in self._tensors.items() if t.shapes[0]}
        batched = {n: t for n, t in shaped.items() if not t.shapes[0][0].is_fixed}
        read = [n for n in batched if n in self._signature.tensors and not batched[n].is_written]
        if read:
            repeating = self._laid_out(base, dict.fromkeys(read, kinds.broadcast_rows))
            yield self._case("repeated row", repeating, compiled=False)
        if LEADING in self._signature.free_axes:
            rows = base.lengths[LEADING]
            assert isinstance(rows, tuple)
            heads = base.but(lengths={LEADING: (2, -(-rows[0] // 2))})
            sliced = dict.fromkeys(batched, kinds.sliced_groups)
            yield self._case("slice of heads", self._laid_out(heads, sliced))
            if read:
                deep = self._subject.recipe(2, self._signature).but(lengths={LEADING: (2, 1, 2)})
                permuted = self._laid_out(deep, dict.fromkeys(read, kinds.transposed))
                yield self._case("permuted leading dimensions", permuted, compiled=False)
        yield from self._writes()

    def sharing(self) -> Iterator[Case]:
        """A written tensor may interleave with another, and be one that it says it may alias."""
        for name, tensor in self._tensors.items():
            is_out = name == self._signature.out
            if not (tensor.is_written or is_out):
                continue
            for other in tensor.may_alias:
                yield self._shared(f"{name} is {other}", other, name, halves=False)
            for other, beside in self._signature.tensors.items():
                same_rows = (
                    len(tensor.shapes[0]) > 1 and tensor.shapes[0][:-1] == beside.shapes[0][:-1]
                )
                if other != name and same_rows and beside.dtypes[0] == tensor.dtypes[0]:
                    if is_out or tensor.strided:
                        yield self._shared(
                            f"{other} and {name} as halves", other, name, halves=True
                        )
                    break

    def _parts(self) -> Iterator[Case]:
        tensor = next((t for t in self._signature.tensors.values() if t.parts > 1), None)
        if tensor is None:
            return
        for size in dict.fromkeys((self._subject.layout_size, 2)):
            recipe = self._subject.recipe(size, self._signature)
            total = tensor.shape(recipe.lengths)[0]
            for parts in dict.fromkeys(ways_to_cut(total, tensor)):
                name = f"{self._subject.describe(size)} in parts of {parts}"
                yield self._case(name, recipe.but(parts=parts), since=2, everywhere=size == 2)
        if len(parts) > 1:
            cut = [name for name, each in self._signature.tensors.items() if each.parts > 1]
            for word, layouts in {
                "strided parts": dict.fromkeys(cut, kinds.padded_rows),
                "parts of different layouts": {f"{name}[1]": kinds.every_other for name in cut},
                "a misaligned part": {f"{name}[1]": kinds.misaligned for name in cut},
            }.items():
                laid_out = self._base.but(parts=parts, layouts=layouts)
                yield self._case(word, laid_out, since=2, compiled=False)

    def _shared(self, name: str, first: str, second: str, halves: bool) -> Case:
        recipe = self._base
        shape, other_shape = (self._tensors[each].shape(recipe.lengths) for each in (first, second))
        whole = (*shape[:-1], shape[-1] + other_shape[-1]) if halves else shape

        def prepare(implementation: Implementation, tensors: Tensors) -> Call:
            values, dtype = recipe.values.get(first), self._tensors[first].dtypes[0]
            shared = tensors.input("shared", whole, dtype, values, written=True)
            views = shared.split([shape[-1], other_shape[-1]], -1) if halves else (shared, shared)
            arguments = recipe.arguments(tensors) | dict(zip((first, second), views, strict=True))
            return self._subject.call(implementation, recipe, tensors, arguments)

        return replace(self._case(name, recipe, since=2, compiled=False), prepare=prepare)

    def _writes(self) -> Iterator[Case]:
        """Into axes of which no two merge, so that any reshape or `contiguous` gives a copy."""
        recipe = self._subject.recipe(2, self._signature)
        if LEADING in self._signature.free_axes:
            recipe = recipe.but(lengths={LEADING: (2, 2, 2)})
        for name, tensor in self._tensors.items():
            if tensor.is_written or name == self._signature.out:
                rank = len(tensor.shape(recipe.lengths))
                layout = kinds.transposed if rank > 1 else kinds.every_other
                yield self._written_or_refused(name, recipe.but(layouts={name: layout}))

    def _written_or_refused(self, name: str, recipe: Recipe) -> Case:
        """After a refusal it does what a user would, so that the results can still be compared."""

        def prepare(implementation: Implementation, tensors: Tensors) -> Call:
            arguments = recipe.arguments(tensors)
            call = partial(self._subject.call, implementation, recipe, tensors)

            def written() -> Any:
                try:
                    return call(arguments)()
                except ValueError as error:
                    if not re.search(rf"\b{name}\b", str(error)):
                        raise
                dense = arguments[name].contiguous()
                results = call(arguments | {name: dense})()
                arguments[name].copy_(dense)
                return results

            return written

        case = self._case(f"permuted {name} is written or refused", recipe, compiled=False)
        return replace(case, prepare=prepare)

    def _strided(self, name: str, turn: int) -> Layout:
        """A vector has only one way to be strided, and a group holds vectors."""
        is_matrix = name in self._tensors and len(self._tensors[name].shape(self._base.lengths)) > 1
        return _STRIDED[turn % len(_STRIDED)] if is_matrix else kinds.every_other

    def _laid_out(self, recipe: Recipe, layouts: Mapping[str, Layout]) -> Recipe:
        """A written argument keeps its layout unless the launcher takes strides."""
        rigid = {n for n, t in self._signature.tensors.items() if t.is_written and not t.strided}
        allowed = {
            n: way for n, way in layouts.items() if n not in rigid or way is kinds.misaligned
        }
        return recipe.but(layouts=allowed)

    def _case(self, name: str, recipe: Recipe, **options: Any) -> Case:
        prefix = "" if self._is_main else f"{self._signature.name}: "
        return self._subject.case(prefix + name, recipe, **options)


def ways_to_cut(total: int, tensor: Tensor) -> list[tuple[int, ...]]:
    """Like q, k and v, and then at places that no block divides."""
    if tensor.equal_parts:
        return [(total // tensor.parts,) * tensor.parts]
    others = min(tensor.parts, total) - 1
    even, odd = max(total // (2 * tensor.parts), 1), max(total // 5 | 1, 1)
    ways = [(total - others * even, *[even] * others), (*[odd, 1][:others], *[1] * (others - 2))]
    return [ways[0], (*ways[1], total - sum(ways[1]))]
