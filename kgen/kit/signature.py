"""What an entry point takes and returns, said once.

The generator derives the checks, the fast path, the operator and `warmup` from it. The verifier
derives its inputs, their layouts, the refusals and the bytes moved.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from kgen.kit.dtypes import ElementType, values_per_element

LEADING = "..."

# The length of each named axis. That of LEADING is a tuple.
Lengths = Mapping[str, int | tuple[int, ...]]


class Axis(NamedTuple):
    name: str
    extra: int = 0  # as in "batch+1"

    @property
    def is_fixed(self) -> bool:
        return self.name.isupper() or self.name.isdecimal()


@dataclass(frozen=True)
class Tensor:
    """`axes` is like "... n n DIM".

    `...` stands for any leading dimensions. A name in capitals is fixed in the file, and is a
    constant there. Any other takes its length from the first argument that has it. An axis may be
    a number, or longer than its name, as in "batch+1". `|` separates alternative shapes.
    """

    axes: str
    dtype: ElementType | tuple[ElementType, ...]  # with several, the first is the usual one
    _: KW_ONLY
    # Written arguments are what an entry point returns if it has no results. State is written
    # too, but outlives the call.
    role: Literal["read", "written", "state", "index"] = "read"
    indexes: str | None = None  # the axis that an index points along
    others: Literal["refused", "real", "any"] = "refused"  # dtypes beyond those listed
    optional: bool = False  # it may be None
    omittable: bool = False  # and is by default
    strided: bool = False  # the launcher takes any strides; otherwise it gets a contiguous tensor
    parts: int = 1  # it may come as a tuple of up to this many pieces of its first axis
    equal_parts: bool = False  # and those must all have one length
    may_alias: tuple[str, ...] = ()  # arguments that may be this very tensor, though it is written
    may_overlap: tuple[str, ...] = ()  # arguments that may share its memory in any way

    @cached_property
    def shapes(self) -> list[list[Axis]]:
        return [[_axis(word) for word in shape.split()] for shape in self.axes.split("|")]

    @property
    def dtypes(self) -> tuple[ElementType, ...]:
        return self.dtype if isinstance(self.dtype, tuple) else (self.dtype,)

    @property
    def is_written(self) -> bool:
        return self.role in ("written", "state")

    def shape(self, lengths: Lengths, alternative: int = 0) -> tuple[int, ...]:
        shape: list[int] = []
        for name, extra in self.shapes[alternative]:
            length = int(name) if name.isdecimal() else lengths[name]
            shape += length if isinstance(length, tuple) else [length + extra]
        if shape:
            shape[-1] //= values_per_element(self.dtypes[0])
        return tuple(shape)


@dataclass(frozen=True)
class Scalar:
    """A Python number. With a default, it is passed by keyword."""

    type: type[bool] | type[int] | type[float]
    default: float | None = None
    example: float = 1  # what the verifier passes if there is no default
    _: KW_ONLY
    omittable: bool = False  # it may be None, and is by default
    since: int = 1  # files of an earlier format lack it


@dataclass(frozen=True)
class Group:
    """A dict of tensors with fixed shapes, like a module's weights. The launcher gets a list."""

    constant: str  # the name under which the file lists the shapes
    shapes: Mapping[str, tuple[int, ...]]
    dtypes: tuple[ElementType, ...]


@dataclass(frozen=True)
class Prepared:
    """What another entry point made of its one argument, or else that argument itself."""

    by: "Signature"


@dataclass(frozen=True)
class Held:
    """Not an argument, but what a method's object keeps for it as `self._NAME`."""

    schema: Literal["Tensor", "Tensor[]", "int[]"]
    written: bool = False


Argument = Tensor | Scalar | Group | Prepared | Held


def unprepared(argument: Argument) -> Argument:
    """The form that a prepared argument is made from. Any other as it is."""
    return (
        next(iter(argument.by.arguments.values())) if isinstance(argument, Prepared) else argument
    )


@dataclass(frozen=True, kw_only=True)
class Gradients:
    """How an entry point is differentiated. With a launcher called `_f`, the template defines

        _f_backward(*incoming, *saves, *keeps, *scalars, *gradients)

    It gets a contiguous gradient for each result, and fills one for each argument `of`: a new
    contiguous tensor, a list of them for parts or a group, or None where none is wanted. It must
    write to nothing else that it is given. With `keeps`, the template also defines

        _f_kept(*arguments), which lists the shape and dtype of each
        _f_keeping(*arguments, *results, *keeps), in place of `_f` where gradients are needed

    A prepared argument reaches all of these as the group that it is made from, so it too calls
    for `_f_keeping`. With `looks_ahead`, the arguments of those two end with a flag for each one
    `of`, which says whether it requires a gradient.
    """

    of: tuple[str, ...]  # each is saved, or has the axes and dtype of a result or a saved tensor
    saves: tuple[str, ...]  # arguments and results
    keeps: tuple[str, ...] = ()  # further tensors, which the forward pass makes only for this
    # Arguments whose gradient is just that of a result, or of one of those in `of`.
    same_as: Mapping[str, str] = field(default_factory=dict)
    looks_ahead: bool = False  # the forward pass works on the gradients of `of`, all plain tensors

    @property
    def flags(self) -> tuple[str, ...]:
        return tuple(f"wants_{name}" for name in self.of if self.looks_ahead)

    @property
    def arguments(self) -> tuple[str, ...]:
        return (*self.of, *self.same_as)


@dataclass(frozen=True, kw_only=True)
class Signature:
    """The template defines `launcher(*arguments, *results)`, which starts the kernels.

    If any tensor is `strided`, the launcher also takes `contiguous=False`, which is true where
    all of them are known to be.
    """

    name: str = "run"
    doc: str = ""
    arguments: Mapping[str, Argument]
    results: Mapping[str, Tensor] = field(default_factory=dict)
    sizes: Mapping[str, int] = field(default_factory=dict)  # of the fixed axes
    launcher: str = "_compute"
    takes_out: bool = False  # a caller may pass the first result's tensor, by its name
    launcher_allocates: bool = False  # it takes no results, and returns them
    wrapper: str | None = None  # the results come in a NamedTuple of this name
    coerce: bool = False  # convert other dtypes and devices instead of refusing them
    gradients: Gradients | None = None  # without them, an argument that requires one is refused
    since: int = 1  # files of an earlier format lack this entry point
    # For a method: the axes whose lengths its object has as attributes, beside `device`.
    method_with: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        known = {*self.sizes, *self.numbers, *(self.method_with or ())}
        for name, tensor in (*self.tensors.items(), *self.results.items()):
            sets_lengths = name in self.tensors and not tensor.optional and tensor.parts == 1
            for axis in (axis for shape in tensor.shapes for axis in shape):
                if axis.name not in known and (axis.is_fixed or not sets_lengths):
                    raise ValueError(f"nothing gives the length of {name}'s axis {axis.name}")
                known.add(axis.name)
        for name, tensor in self.tensors.items():
            if tensor.role == "index" and tensor.indexes not in known:
                raise ValueError(f"the index {name} needs the axis that it `indexes`")
            if tensor.is_written and self.coerce:
                raise ValueError(f"coerce cannot write into a converted copy of {name}")
        if self.gradients:
            self._check_gradients(self.gradients)

    def _check_gradients(self, gradients: Gradients) -> None:
        is_written = any(tensor.is_written for tensor in self.tensors.values())
        allocates = self.launcher_allocates and not gradients.keeps  # `_f_keeping` never does
        if is_written or self.coerce or allocates or self.method_with is not None:
            raise ValueError("gradients need a function that neither writes nor converts arguments")
        if gradients.keeps and len(self.results) > 1:
            raise ValueError("gradients can keep tensors only beside a single result")
        named = {*gradients.arguments, *gradients.saves, *gradients.same_as.values()}
        if unknown := sorted(named - {*self.arguments, *self.results}):
            raise ValueError(f"gradients name {unknown[0]}, which is no argument or result")
        for name in gradients.of:
            self.shaped_like(name)

    def shaped_like(self, name: str) -> str:
        """The saved tensor or the result whose form an argument's gradient has."""
        assert self.gradients is not None
        if name in self.gradients.saves:
            return name
        saved = {n: t for n, t in self.tensors.items() if n in self.gradients.saves}
        if (own := self.tensors.get(name)) and len(own.dtypes) == own.parts == 1:
            for other, tensor in (*saved.items(), *self.results.items()):
                if (tensor.axes, tensor.dtypes, tensor.parts) == (own.axes, own.dtypes, 1):
                    return other
        raise ValueError(f"nothing that is saved gives the form of {name}'s gradient")

    def has_gradient(self, name: str) -> bool:
        return self.gradients is not None and name in self.gradients.arguments

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        return {name: a for name, a in self.arguments.items() if isinstance(a, Tensor)}

    @property
    def numbers(self) -> set[str]:
        """The axes that are written as their lengths."""
        tensors = (*self.tensors.values(), *self.results.values())
        return {a.name for t in tensors for shape in t.shapes for a in shape if a.name.isdecimal()}

    @property
    def out(self) -> str | None:
        """The keyword that takes a caller's tensor."""
        return next(iter(self.results)) if self.takes_out else None

    @property
    def returned(self) -> list[str]:
        return list(self.results) or [n for n, t in self.tensors.items() if t.role == "written"]

    @cached_property
    def free_axes(self) -> list[str]:
        axes = (axis for tensor in self.tensors.values() for axis in tensor.shapes[0])
        return list(dict.fromkeys(axis.name for axis in axes if not axis.is_fixed))

    def lengths(self, size: int | tuple[int, ...], axes: tuple[str, ...] = ()) -> Lengths:
        """Of a call of this size along `axes`, or else along the first named axis or the rows."""
        axes = axes or (*(name for name in self.free_axes if name != LEADING), LEADING)[:1]
        sizes = dict(zip(axes, size if isinstance(size, tuple) else (size,), strict=True))
        free = {name: sizes.get(name, 1 if name == LEADING else 3) for name in self.free_axes}
        return {**self.sizes, **{name: (n,) if name == LEADING else n for name, n in free.items()}}

    def bytes_moved(self, lengths: Lengths) -> int:
        """If each tensor is read or written once, and a written argument both."""
        return sum(
            math.prod(t.shape(lengths)) * t.dtypes[0].itemsize * (2 if t.role == "written" else 1)
            for t in (*self.tensors.values(), *self.results.values())
        )

    def bytes_moved_backward(self, lengths: Lengths) -> int:
        """If it reads each incoming gradient and saved tensor once, and writes each gradient."""
        assert self.gradients is not None
        tensors = {**self.tensors, **self.results}
        names = (*self.results, *self.gradients.saves, *self.gradients.of)
        moved = (tensors[name] for name in names if name in tensors)
        return sum(math.prod(t.shape(lengths)) * t.dtypes[0].itemsize for t in moved)


def _axis(word: str) -> Axis:
    match = re.fullmatch(r"(\.\.\.|[A-Za-z]\w*|\d+)(?:\+(\d+))?", word)
    if match is None:
        raise ValueError(f"{word!r} is no axis; write a name, `...`, or one like batch+1")
    return Axis(match[1], int(match[2] or 0))
