"""What stands between an entry point and its launcher, for eager calls and as a torch operator."""

import string
from collections.abc import Iterator, Mapping

from kgen.codegen.entry.shapes import Shapes, dtype_of
from kgen.codegen.filling import FilledLines
from kgen.kit.formatting import LINE_LENGTH, Lines
from kgen.kit.signature import Argument, Group, Held, Scalar, Signature, Tensor


def is_list(argument: Argument) -> bool:
    return isinstance(argument, Group) or (isinstance(argument, Tensor) and argument.parts > 1)


def number(name: str, scalar: Scalar) -> str:
    """A caller's value as the type that an operator takes."""
    return f"None if {name} is None else " * scalar.omittable + f"{scalar.type.__name__}({name})"


def annotation(tensors: int) -> str:
    if tensors > 1:
        return f"tuple[{', '.join(['torch.Tensor'] * tensors)}]"
    return "torch.Tensor" if tensors else "None"


def functions(signature: Signature) -> Iterator[str]:
    shapes = Shapes(signature)
    yield _checked_call(signature, shapes)
    if signature.results:
        yield _fake(signature, shapes)


def registration(signature: Signature, family: str) -> str:
    name = signature.name
    results = ", ".join(["Tensor"] * len(signature.results))
    returns = results if len(signature.results) == 1 else f"({results})"
    functions = [f"_{name}", f"_{name}_fake" * bool(signature.results)]
    return operator(family, name, schema_of(signature.arguments), returns, functions)


def operator(family: str, name: str, arguments: str, returns: str, functions: list[str]) -> str:
    lines, schema = Lines(), _string(f"({arguments}) -> {returns}")
    lines.call(f"_{name}_operator = _operator(", [f'"{family}_{name}"', schema, *functions])
    return str(lines)


def schema_of(arguments: Mapping[str, Argument]) -> str:
    marks = iter(string.ascii_lowercase)
    return ", ".join(f"{_schema_type(a, marks)} {name}" for name, a in arguments.items())


def _string(text: str) -> str:
    """A literal, in two or more pieces if it is too long for a line."""
    if len(text) <= LINE_LENGTH - 7:
        return f'"{text}"'
    cut = text.rindex(", ", 0, LINE_LENGTH - 8) + 2
    return f'"{text[:cut]}"\n    {_string(text[cut:])}'


def _schema_type(argument: Argument, marks: Iterator[str]) -> str:
    if isinstance(argument, Scalar):
        return argument.type.__name__ + "?" * argument.omittable
    if isinstance(argument, Held):
        return f"Tensor({next(marks)}!)" if argument.written else argument.schema
    if isinstance(argument, Tensor) and not is_list(argument):
        return (f"Tensor({next(marks)}!)" if argument.is_written else "Tensor") + (
            "?" * argument.optional
        )
    return "Tensor[]" if is_list(argument) else "Tensor"


def _checked_call(signature: Signature, shapes: Shapes) -> str:
    lines, out = FilledLines(), signature.out
    parameters = [*signature.arguments, f"{out}=None" if out else ""]
    lines.call(f"def _{signature.name}(", parameters, f") -> {annotation(len(signature.results))}:")
    body = lines.body()
    claim_written(body, signature)
    first = next(iter(signature.arguments))
    if signature.coerce:
        spread = ["*" * is_list(tensor) + name for name, tensor in signature.tensors.items()]
        body.add(f"home = {first}.device")
        body.call("device = _compute_device(", spread)
    arguments = [prepare(body, name, a, signature) for name, a in signature.arguments.items()]
    if signature.launcher_allocates:
        body.call(f"return {signature.launcher}(", arguments)
        return str(lines)

    names, returned = [], []
    for name, result in signature.results.items():
        opening, items = shapes.allocation(result, eager=True)
        is_direct = name == out and result.strided and not signature.coerce
        names.append("result" if name == out and not is_direct else name)
        if name == out and not is_direct and not signature.coerce:
            body.add(f"result = {out}")
            condition = f"if {out} is None or not {out}.is_contiguous():"
        else:
            condition = f"if {out} is None:" * is_direct
        body.under(condition or None).call(f"{names[-1]} = {opening}", items)
        returned.append(names[-1] + ".to(home)" * signature.coerce)
    body.call(f"{signature.launcher}(", [*arguments, *names])
    if "result" in names:
        is_done = f"{out} is None" + f" or {out} is result" * (not signature.coerce)
        returned[0] += f" if {is_done} else {out}.copy_(result)"
    if returned:
        body.add(f"return {', '.join(returned)}")
    return str(lines)


def claim_written(lines: Lines, signature: Signature) -> None:
    """Refuse what cannot be written, and tell autograd of the rest."""
    sources = [n for n, a in signature.arguments.items() if not isinstance(a, Scalar | Held)]
    written = {name: tensor for name, tensor in signature.tensors.items() if tensor.is_written}
    groups: list[tuple[str | None, dict[str, Tensor]]] = [(None, written)] if written else []
    if out := signature.out:
        groups.append((f"if {out} is not None:", {out: signature.results[out]}))
    for condition, tensors in groups:
        body, others = lines.under(condition), list(sources)
        for name, tensor in tensors.items():
            others = [other for other in others if other != name]
            inputs = [
                f"{other}=_unless_same({other}, {name})"
                if other in tensor.may_alias
                else f"{other}={other}"
                for other in others
                if other not in tensor.may_overlap
            ]
            body.call("_check_writable(", [f'"{name}"', name, *inputs])
            if not tensor.strided and name != out:
                body.call("_check_contiguous(", [f'"{name}"', name])
        marked = f"({', '.join(tensors)})" if len(tensors) > 1 else next(iter(tensors))
        body.add(f"torch.autograd.graph.increment_version({marked})  # as in-place ops do")


def prepare(lines: Lines, name: str, argument: Argument, signature: Signature) -> str:
    """The argument as the launcher takes it. What is too long for the call gets its own line."""
    if isinstance(argument, Scalar | Held) or (
        isinstance(argument, Tensor) and argument.is_written
    ):
        return name
    value = "part" if is_list(argument) else name
    is_tensor = isinstance(argument, Tensor)
    if isinstance(argument, Tensor) and signature.coerce:
        value += f".to(device, {dtype_of(argument.dtypes[:1])})"
    strided = isinstance(argument, Tensor) and argument.strided
    value = f"_resolved({value})" if strided else f"_dense({value})"
    if is_list(argument):
        value = f"[{value} for part in {name}]"
    elif isinstance(argument, Tensor) and argument.optional:
        value = f"None if {name} is None else {value}"
    elif not (is_tensor and signature.coerce):
        return value
    lines.add(f"{name} = {value}")
    return name


def _fake(signature: Signature, shapes: Shapes) -> str:
    lines = Lines()
    returns = annotation(len(signature.results))
    lines.call(f"def _{signature.name}_fake(", signature.arguments, f") -> {returns}:")
    body, is_one = lines.body(), len(signature.results) == 1
    for name, result in signature.results.items():
        opening, items = shapes.allocation(result)
        body.call(f"return {opening}" if is_one else f"{name} = {opening}", items)
    if not is_one:
        body.add(f"return {', '.join(signature.results)}")
    return str(lines)
