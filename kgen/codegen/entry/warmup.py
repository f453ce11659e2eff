"""`warmup`: one small call of each entry point in each form that compiles to other code."""

from collections.abc import Sequence
from typing import Any

from kgen.codegen.entry.shapes import dtype_of
from kgen.kit.buckets import Size
from kgen.kit.family import Stage
from kgen.kit.formatting import Lines, tuple_of
from kgen.kit.signature import Group, Prepared, Scalar, Signature, Tensor, unprepared


def function(signatures: Sequence[Signature], stages: Sequence[Stage[Any]]) -> str:
    lines = Lines()
    body = lines.under('def warmup(device: torch.device | str = "cuda") -> None:')
    body.add('"""Compile now, so that no call on contiguous, aligned tensors has to."""')
    body.add("zeros = functools.partial(torch.zeros, device=device)")
    makers = {
        a.by.name for s in signatures for a in s.arguments.values() if isinstance(a, Prepared)
    }
    for signature in signatures:
        if signature.name not in makers:
            for size, axes in _sizes(signature, stages):
                _calls(body, signature, size, axes)
    return str(lines)


def _sizes(
    signature: Signature, stages: Sequence[Stage[Any]]
) -> list[tuple[Size, tuple[str, ...]]]:
    """The smallest in each bucket of the stages whose axes this entry point has."""
    sizes = []
    for stage in stages:
        if set(stage.axes) <= set(signature.free_axes):
            limits = [b.limit if isinstance(b.limit, tuple) else (b.limit,) for b in stage.buckets]
            for limit in limits:
                smallest = tuple(
                    _after_the_limit_before(end, [other[axis] for other in limits], stage.smallest)
                    for axis, end in enumerate(limit)
                )
                sizes.append((smallest, stage.axes))
    return list(dict.fromkeys(sizes)) or [(1, ())]


def _after_the_limit_before(end: int | None, ends: list[int | None], first: int) -> int:
    return max((other + 1 for other in ends if other and (not end or other < end)), default=first)


def _calls(lines: Lines, signature: Signature, size: Size, axes: tuple[str, ...]) -> None:
    lengths, arguments, loops = signature.lengths(size, axes), [], []
    for name, given in signature.arguments.items():
        argument = unprepared(given)
        if isinstance(argument, Scalar):
            has_both = argument.type is bool
            loops += [(name, ["False", "True"])] * has_both
            value = name if has_both else repr(argument.type(argument.default or argument.example))
            arguments.append(value if argument.default is None else f"{name}={value}")
            continue
        arguments.append(name)
        if isinstance(argument, Group):
            each = f"zeros(shape, dtype={{}}) for key, shape in {argument.constant}.items()"
            forms = [f"{{key: {each.format(dtype_of((d,)))}}}" for d in argument.dtypes]
        else:
            assert isinstance(argument, Tensor)
            shape = tuple_of([*map(str, argument.shape(lengths))])
            forms = [f"zeros({shape}, dtype={dtype_of((dtype,))})" for dtype in argument.dtypes]
            forms += ["None"] * argument.optional
        if len(forms) == 1:
            lines.add(f"{name} = {forms[0]}")
        else:
            lines.call(f"{name}_forms = [", forms, "]")
            loops.append((name, []))
    for name, values in loops:
        lines = lines.under(f"for {name} in {tuple_of(values) if values else f'{name}_forms'}:")
    lines.call(f"{signature.name}(", arguments)
