"""An entry point's way through autograd: an operator for each pass, and hooks that join them."""

from collections.abc import Iterator

from kgen.codegen.entry import dispatch
from kgen.codegen.entry.shapes import Shapes, dtype_of
from kgen.kit.dtypes import DType
from kgen.kit.formatting import Lines
from kgen.kit.signature import Argument, Scalar, Signature, Tensor, unprepared


def write_docstring(lines: Lines, signature: Signature) -> None:
    *others, last = filter(signature.has_gradient, signature.arguments)
    note = f"Gradients reach {', '.join(others)}{' and ' * bool(others)}{last}."
    if not signature.doc:
        return lines.add(f'"""{note}"""')
    for line in (f'"""{signature.doc}', "", note, '"""'):
        lines.add(line)


def write_autocast(lines: Lines, signature: Signature) -> None:
    """For the arguments that have gradients, and only a 16-bit dtype."""
    for name, tensor in signature.tensors.items():
        if signature.has_gradient(name) and DType.FLOAT32 not in tensor.dtypes:
            lines.add(f"{name} = _autocast({name}, {dtype_of(tensor.dtypes[:1])})")


def branch(lines: Lines, signature: Signature) -> Lines:
    lines.call("if _needs_gradients(", filter(signature.has_gradient, signature.arguments), "):")
    return lines.body()


def write_call(lines: Lines, signature: Signature) -> None:
    assert signature.gradients is not None
    step, out = f"_{signature.name}_forward_step(", signature.out
    arguments = [
        dispatch.number(name, argument) if isinstance(argument, Scalar) else name
        for name, argument in signature.arguments.items()
    ]
    if signature.gradients.looks_ahead:
        arguments += [f"{name}.requires_grad" for name in signature.gradients.of]
    if not out:
        return lines.call(f"return {step}", arguments, ")[0]" if signature.gradients.keeps else ")")
    others = list(signature.results)[1:]
    names = ["result", *others, *["*_"] * bool(signature.gradients.keeps)]
    lines.call(f"{', '.join(names)} = {step}", arguments)
    lines.add(", ".join([f"return result if {out} is None else {out}.copy_(result)", *others]))


def functions(signature: Signature) -> Iterator[str]:
    return _Passes(signature).functions() if signature.gradients else iter(())


def registration(signature: Signature, family: str) -> str:
    return _Passes(signature).registration(family) if signature.gradients else ""


class _Passes:
    def __init__(self, signature: Signature) -> None:
        assert signature.gradients is not None
        self._signature, self._name = signature, signature.name
        self._gradients = gradients = signature.gradients
        self._arguments = {name: unprepared(a) for name, a in signature.arguments.items()}
        self._outputs = [*signature.results, *gradients.keeps]
        self._incoming = [f"grad_{name}" for name in signature.results]
        self._scalars = {n: a for n, a in self._arguments.items() if isinstance(a, Scalar)}
        self._arguments |= dict.fromkeys(gradients.flags, Scalar(bool))  # for the forward pass only
        self._saved = [*gradients.saves, *gradients.keeps]
        # Otherwise the forward pass is the one that runs without gradients.
        self._has_own_forward = bool(gradients.keeps) or self._arguments != signature.arguments

        plain = Tensor("...", DType.FLOAT32)
        self._backward_arguments: dict[str, Argument] = {
            name: self._arguments.get(name, plain)
            for name in (*self._incoming, *self._saved, *self._scalars)
        }
        like = map(signature.shaped_like, gradients.of)
        self._forms = [name if name in gradients.saves else f"grad_{name}" for name in like]

    def functions(self) -> Iterator[str]:
        if self._has_own_forward:
            yield from (self._forward(), self._forward_fake())
        yield from (self._save(), self._differentiate(), self._backward(), self._backward_fake())

    def registration(self, family: str) -> str:
        name, count = self._name, len(self._outputs)
        returns = f"({', '.join(['Tensor'] * count)})" if count > 1 else "Tensor"
        function = f"_{name}" + "_forward" * self._has_own_forward
        forward = [function, f"{function}_fake", f"(_{name}_save, _{name}_gradients)"]
        backward = [f"_{name}_backward", f"_{name}_backward_fake"]
        given = dispatch.schema_of(self._arguments)
        taken = f"{dispatch.schema_of(self._backward_arguments)}, bool[] wanted"
        steps = Lines()
        steps.call(
            f"_{name}_recorded = _recorded(", [function, f"_{name}_save", f"_{name}_gradients"]
        )
        for part, eager in (("forward", "recorded"), ("backward", "backward")):
            both = [f"_{name}_{eager}", f"_{name}_{part}_operator"]
            steps.call(f"_{name}_{part}_step = _unless_eager(", both)
        return "\n".join(
            [
                dispatch.operator(family, f"{name}_forward", given, returns, forward),
                dispatch.operator(family, f"{name}_backward", taken, "Tensor[]", backward),
                str(steps),
            ]
        )

    def _forward(self) -> str:
        lines, signature = self._opening("forward"), self._signature
        body = lines.body()
        arguments = [dispatch.prepare(body, n, a, signature) for n, a in self._arguments.items()]
        self._allocate(body, eager=True)
        body.call(f"{signature.launcher}_keeping(", [*arguments, *self._outputs])
        body.add(f"return {', '.join(self._outputs)}")
        return str(lines)

    def _forward_fake(self) -> str:
        lines = self._opening("forward_fake")
        self._allocate(lines.body(), eager=False)
        lines.body().add(f"return {', '.join(self._outputs)}")
        return str(lines)

    def _opening(self, suffix: str) -> Lines:
        lines, returns = Lines(), dispatch.annotation(len(self._outputs))
        lines.call(f"def _{self._name}_{suffix}(", self._arguments, f") -> {returns}:")
        return lines

    def _allocate(self, lines: Lines, eager: bool) -> None:
        for name, result in self._signature.results.items():
            opening, items = Shapes(self._signature).allocation(result, eager)
            lines.call(f"{name} = {opening}", items)
        if keeps := self._gradients.keeps:
            lines.call(f"forms = {self._signature.launcher}_kept(", self._arguments)
            new = (
                f"_empty({name}, shape, dtype)"
                if eager
                else f"{name}.new_empty(shape, dtype=dtype)"
            )
            lines.add(f"{_targets(keeps)} = ({new} for shape, dtype in forms)")

    def _save(self) -> str:
        lines, keeps = Lines(), self._gradients.keeps
        body = lines.under(f"def _{self._name}_save(ctx, inputs, output) -> None:")
        used = {*self._saved, *self._scalars}
        if used.intersection(self._arguments):
            body.add(f"{_targets([n if n in used else '_' for n in self._arguments])} = inputs")
        if used.intersection(self._outputs):
            body.add(f"{', '.join(n if n in used else '_' for n in self._outputs)} = output")
        body.call("_save(", ["ctx", *self._saved])
        for name in self._scalars:
            body.add(f"ctx.{name} = {name}")
        if keeps:
            body.call("ctx.mark_non_differentiable(", keeps)
            body.add("ctx.set_materialize_grads(False)  # or what is kept would get one of zeros")
        return str(lines)

    def _differentiate(self) -> str:
        lines, gradients, names = Lines(), self._gradients, list(self._arguments)
        parameters = ["ctx", *self._incoming, "*_" * bool(gradients.keeps), "needs=None"]
        lines.call(f"def _{self._name}_gradients(", parameters, ") -> tuple:")
        body = lines.body()
        body.add("_check_first_derivative()")
        body.add("needs = needs or ctx.needs_input_grad")
        if gradients.keeps:
            body.under(f"if {self._incoming[0]} is None:").add("return tuple(_nesting(needs))")
        needs = []
        for name in gradients.of:
            sharers = [name, *(n for n, source in gradients.same_as.items() if source == name)]
            needs.append(" or ".join(f"needs[{names.index(each)}]" for each in sharers))
        body.call("needs = [", needs, "]")
        items = [f"_{self._name}_backward_step", "needs", *self._incoming, "*_saved(ctx)"]
        items += [f"ctx.{name}" for name in self._scalars]
        targets = _targets([f"grad_{name}" for name in gradients.of])
        body.call(f"{targets} = _wanted_gradients(", items)
        sources = {name: name for name in gradients.of} | dict(gradients.same_as)
        returned = [f"grad_{sources[name]}" if name in sources else "None" for name in names]
        body.add(f"return {_targets(returned)}")
        return str(lines)

    def _backward(self) -> str:
        lines = self._backward_opening("backward")
        body, made = lines.body(), [f"grad_{name}" for name in self._gradients.of]
        arguments = [
            dispatch.prepare(body, name, argument, self._signature)
            for name, argument in self._backward_arguments.items()
        ]
        body.call(f"{_targets(made)} = _new_gradients(", [f"[{', '.join(self._forms)}]", "wanted"])
        body.call(f"{self._signature.launcher}_backward(", [*arguments, *made])
        body.call("return _present(", made)
        return str(lines)

    def _backward_fake(self) -> str:
        lines = self._backward_opening("backward_fake")
        lines.body().call("return _fake_gradients(", [f"[{', '.join(self._forms)}]", "wanted"])
        return str(lines)

    def _backward_opening(self, suffix: str) -> Lines:
        lines, parameters = Lines(), [*self._backward_arguments, "wanted"]
        lines.call(f"def _{self._name}_{suffix}(", parameters, ") -> list[torch.Tensor]:")
        return lines


def _targets(names: list[str] | tuple[str, ...]) -> str:
    """A tuple, with parentheses only around a single name."""
    return ", ".join(names) if len(names) > 1 else f"({names[0]},)"
