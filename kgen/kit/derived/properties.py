"""The properties of one signature: what it refuses, converts and tells autograd."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch.autograd import forward_ad

from kgen.kit import tensors as kinds
from kgen.kit.compare import MismatchError, expect_same_bits, leaves
from kgen.kit.derived.recipe import Recipe
from kgen.kit.derived.subject import Subject
from kgen.kit.harness import Implementation, Promise, Reach
from kgen.kit.refusals import expect_refusal
from kgen.kit.signature import LEADING, Group, Signature, Tensor, unprepared
from kgen.kit.tensors import Tensors

# Wrong values for one tensor, given its name, what the signature says of it, and the right one.
Spoiler = Callable[[str, Tensor | None, torch.Tensor], list[Any]]


class _Trial:
    """An entry point and good arguments for it, of which a few can be changed at a time."""

    def __init__(
        self, subject: Subject, recipe: Recipe, module: Implementation, tensors: Tensors
    ) -> None:
        self.tensors, self.arguments = tensors, recipe.arguments(tensors)
        self._call = partial(subject.call, module, recipe, tensors)

    def __call__(self, **changes: Any) -> Any:
        return self._call(self.arguments | changes)()

    def refuses(self, culprit: str, **changes: Any) -> None:
        expect_refusal(culprit, self, changes)


class DerivedProperties:
    def __init__(self, subject: Subject, signature: Signature) -> None:
        self._subject, self._signature = subject, signature
        self._declared = dict(signature.tensors)
        self._written = [name for name, tensor in signature.tensors.items() if tensor.is_written]
        self._recipe = subject.recipe(3, signature)
        if out := signature.out:
            self._declared[out] = signature.results[out]
            self._written.append(out)

    def all(self) -> Iterator[Promise]:
        signature, refusal = self._signature, self._refusal
        yield refusal("a wrong shape", self._wrong_shapes)
        yield refusal("something that is no tensor", lambda *_: [[1.0], 1.0])
        yield refusal("an input that needs a gradient", self._needing_gradients)
        yield self._property("a tangent is refused", self._tangents, since=2)
        if signature.coerce:
            yield self._property(
                "another dtype is converted", partial(self._converted, torch.float64)
            )
            yield self._property(
                "a CPU tensor is converted", partial(self._converted, "cpu"), Reach.GPU
            )
        else:
            yield refusal("a wrong dtype", self._wrong_dtypes)
            yield refusal("a second device", self._second_device)
        if len(signature.arguments) > len(signature.tensors):
            yield self._property("a missing or unknown key is refused", self._wrong_keys)
        if any(tensor.parts > 1 for tensor in signature.tensors.values()):
            yield self._property("wrong parts are refused", self._wrong_parts, since=2)
        if any(tensor.indexes for tensor in signature.tensors.values()):
            yield self._property("an index out of range touches nothing", self._stray_indices)
        if self._written:
            since = 2 if signature.coerce else 1
            yield self._property("overlapping writes are refused", self._overlaps, since=since)
            yield self._property("a negated view is not written", self._negated_writes, since=2)
            yield self._property("autograd is told of each write", self._versions)

    def _property(
        self,
        name: str,
        check: Callable[[_Trial], None],
        reach: Reach = Reach.ANYWHERE,
        since: int = 1,
    ) -> Promise:
        def both_ways(module: Implementation, tensors: Tensors) -> None:
            out = self._signature.out
            for layouts in [{}, {out: kinds.contiguous}] if out else [{}]:
                check(_Trial(self._subject, self._recipe.but(layouts=layouts), module, tensors))

        since = max(since, self._signature.since)
        is_main = self._signature is self._subject.signatures[0]
        prefix = "" if is_main else f"{self._signature.name}: "
        return Promise(prefix + name, both_ways, reach, since, everywhere=False)

    def _refusal(self, what: str, spoil: Spoiler) -> Promise:
        def check(trial: _Trial) -> None:
            for name, value in trial.arguments.items():
                members = value if isinstance(value, dict) else {name: value}
                for key, tensor in members.items():
                    if isinstance(tensor, torch.Tensor):
                        with torch.enable_grad():
                            for bad in spoil(key, self._declared.get(key), tensor):
                                spoiled = bad if key == name else members | {key: bad}
                                trial.refuses(key, **{name: spoiled})

        return self._property(f"{what} is refused", check)

    def _wrong_shapes(self, name: str, tensor: Tensor | None, good: torch.Tensor) -> list[Any]:
        """Each axis longer and shorter, and the rank too, unless this argument sets it."""
        shape, free = tuple(good.shape), self._axes_set_by(name)
        names = [axis.name for axis in tensor.shapes[0]] if tensor else [""] * len(shape)
        shapes = [
            (*shape[:index], shape[index] + change, *shape[index + 1 :])
            for index, axis in enumerate(names)  # the recipe has one leading dimension
            if axis not in free or axis in names[:index]
            for change in (1, -1)
        ]
        shapes += [shape[2:]] if LEADING in free else [(1, *shape), (*shape, 1), shape[1:], ()]
        alternatives = range(len(tensor.shapes) if tensor else 0)
        right = [tensor.shape(self._recipe.lengths, i) for i in alternatives if tensor]
        return [good.new_zeros(wrong) for wrong in shapes if wrong not in right]

    def _axes_set_by(self, name: str) -> set[str]:
        signature = self._signature
        known = {*signature.sizes, *signature.numbers, *(signature.method_with or ())}
        for each, tensor in signature.tensors.items():
            axes = {axis.name for axis in tensor.shapes[0]}
            if each == name:
                return axes - known
            known |= axes
        return set()

    def _needing_gradients(self, name: str, _: Tensor | None, good: torch.Tensor) -> list[Any]:
        signature = self._signature
        groups = [n for n, a in signature.arguments.items() if isinstance(unprepared(a), Group)]
        owners = [name] if name in self._declared else groups
        if not good.is_floating_point() or any(map(signature.has_gradient, owners)):
            return []
        return [good.clone().requires_grad_()]

    def _wrong_dtypes(self, _: str, tensor: Tensor | None, good: torch.Tensor) -> list[Any]:
        others = tensor.others if tensor else "refused"
        wrong = {"refused": [torch.float64, torch.int16], "real": [torch.complex64], "any": []}
        return [good.new_zeros(good.shape, dtype=dtype) for dtype in wrong[others]]

    def _second_device(self, name: str, _: Tensor | None, good: torch.Tensor) -> list[Any]:
        first, argument = next(iter(self._signature.arguments.items()))
        if isinstance(argument, Group):
            first = next(iter(argument.shapes))
        return [] if name == first and self._signature.method_with is None else [good.to("meta")]

    def _tangents(self, trial: _Trial) -> None:
        for name, value in trial.arguments.items():
            if isinstance(value, torch.Tensor) and value.is_floating_point() and value.itemsize > 1:
                with forward_ad.dual_level():
                    trial.refuses(name, **{name: forward_ad.make_dual(value, value.clone())})

    def _converted(self, to: Any, trial: _Trial) -> None:
        """Each argument on its own, and then all at once."""
        expected = [result.clone() for result in leaves(trial())]
        names = [n for n, t in self._signature.tensors.items() if t.role == "read"]
        for changed in (*([name] for name in names), names):
            arguments = {name: trial.arguments[name].to(to) for name in changed}
            home = arguments.get(names[0], trial.arguments[names[0]]).device
            wanted = [result.to(home) for result in expected]
            if self._signature.out in trial.arguments:
                wanted[0] = expected[0]
            expect_same_bits(trial(**arguments), wanted, f"with {', '.join(changed)} as {to}")

    def _wrong_keys(self, trial: _Trial) -> None:
        for name, group in trial.arguments.items():
            if isinstance(group, dict):
                for key in group:
                    trial.refuses(key, **{name: {k: v for k, v in group.items() if k != key}})
                trial.refuses("stray.weight", **{name: group | {"stray.weight": group[key]}})
                trial.refuses(name, **{name: list(group.values())})

    def _wrong_parts(self, trial: _Trial) -> None:
        cut = {name: tensor for name, tensor in self._signature.tensors.items() if tensor.parts > 1}
        for index, (name, tensor) in enumerate(cut.items()):
            whole = trial.arguments[name]
            first, rest = whole[:1], whole[1:]
            wrong = [(), (whole, first), (rest,), (whole, whole[:0]), (first, rest[None])]
            wrong += [(first, [1.0]), (first,) * tensor.parts + (whole[tensor.parts :],)]
            if whole.ndim > 1:
                wrong.append((first, rest[..., 1:]))
            if (tensor.equal_parts or index) and len(whole) > 2:
                wrong.append((first, rest))
            for parts in wrong:
                trial.refuses(name, **{name: parts})

    def _stray_indices(self, trial: _Trial) -> None:
        """Any result will do, or a refusal. The interpreter checks each access."""
        for name, tensor in self._signature.tensors.items():
            if tensor.indexes:
                end: Any = self._recipe.lengths[tensor.indexes]
                for stray in (-1, end, 2**30):
                    with suppress(ValueError):
                        trial(**{name: torch.full_like(trial.arguments[name], stray)})
        for name, made in trial.tensors.made.items():
            if not made.guarded.guards_intact():
                raise MismatchError(f"wrote outside {name}")

    def _overlaps(self, trial: _Trial) -> None:
        for name in filter(trial.arguments.__contains__, self._written):
            written, declared = trial.arguments[name], self._declared[name]
            if len(written) > 1:
                trial.refuses(name, **{name: written[:1].clone().expand_as(written)})
            for other in self._signature.tensors.keys() - {name, *declared.may_overlap}:
                beside = trial.arguments[other]
                for first, second in itertools.permutations([(name, written), (other, beside)]):
                    # From the last element of the first, from its start, and just after its end.
                    last = (first[1].nbytes - 1) // second[1].itemsize * second[1].itemsize
                    trial.refuses(name, **_in_one_buffer(first, second, last))
                    if other not in declared.may_alias:
                        trial.refuses(name, **_in_one_buffer(first, second, 0))
                    if first[1].nbytes % second[1].itemsize == 0:
                        trial(**_in_one_buffer(first, second, first[1].nbytes))

    def _negated_writes(self, trial: _Trial) -> None:
        for name in filter(trial.arguments.__contains__, self._written):
            if trial.arguments[name].is_floating_point():
                trial.refuses(name, **{name: torch._neg_view(trial.arguments[name])})

    def _versions(self, trial: _Trial) -> None:
        """On the fast path, and on the one that strides take."""
        for name in filter(trial.arguments.__contains__, self._written):
            usual = trial.arguments[name]
            can_stride = self._declared[name].strided or name == self._signature.out
            strided = torch.stack([usual, usual], -1)[..., 0]
            for tensor in [usual, strided] if can_stride else [usual]:
                before = tensor._version
                trial(**{name: tensor})
                if tensor._version == before:
                    raise MismatchError(f"{name} was written, but its version counter did not move")


def _in_one_buffer(
    first: tuple[str, torch.Tensor], second: tuple[str, torch.Tensor], gap: int
) -> Mapping[str, torch.Tensor]:
    """Copies of both, of which the second starts `gap` bytes after the first."""
    size = first[1].nbytes + second[1].nbytes + 16
    buffer, views = torch.zeros(size, dtype=torch.uint8, device=first[1].device), {}
    for (name, tensor), start in ((first, 0), (second, gap)):
        view = buffer[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        views[name] = view.copy_(tensor)
    return views
