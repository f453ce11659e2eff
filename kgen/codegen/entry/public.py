"""An entry point as its callers see it: the fast path, the checks, and the way to its kernels."""

from kgen.codegen.entry import dispatch, fast_path, gradients
from kgen.codegen.entry.shapes import Shapes, dtype_of
from kgen.codegen.filling import FilledLines
from kgen.kit.formatting import LINE_LENGTH, Lines
from kgen.kit.signature import (
    Argument,
    Group,
    Held,
    Prepared,
    Scalar,
    Signature,
    Tensor,
    unprepared,
)


def wrapper(signature: Signature) -> str:
    fields = "".join(f"\n    {name}: torch.Tensor" for name in signature.results)
    doc = f"What `{signature.name}` makes. It does not follow later changes to its sources."
    return f'class {signature.wrapper}(NamedTuple):\n    """{doc}"""\n{fields}'


def function(signature: Signature) -> str:
    lines = FilledLines(0 if signature.method_with is None else 4)
    returns = dispatch.annotation(len(signature.returned))
    lines.call(
        f"def {signature.name}(", _parameters(signature), f") -> {signature.wrapper or returns}:"
    )
    body, shapes = lines.body(), Shapes(signature)
    if signature.gradients:
        gradients.write_docstring(body, signature)
    elif signature.doc:
        body.add(f'"""{signature.doc}"""')
    fast_path.write(body, signature)
    gradients.write_autocast(body, signature)
    _Checks(body, signature, shapes).write()
    _call(body, signature)
    return str(lines)


def _parameters(signature: Signature) -> list[str]:
    positional = [] if signature.method_with is None else ["self"]
    keywords = []
    for name, argument in signature.arguments.items():
        if isinstance(argument, Scalar) and argument.default is not None:
            keywords.append(f"{name}: {_annotation(argument)} = {argument.default}")
        elif not isinstance(argument, Held):
            omittable = isinstance(argument, Tensor | Scalar) and argument.omittable
            positional.append(f"{name}: {_annotation(argument)}{' = None' * omittable}")
    if signature.out:
        keywords.append(f"{signature.out}: torch.Tensor | None = None")
    if not signature.tensors:
        keywords.append("device: torch.device | None = None")
    return [*positional, *["*"] * bool(keywords), *keywords]


def _annotation(argument: Argument) -> str:
    if isinstance(argument, Scalar):
        return argument.type.__name__ + " | None" * argument.omittable
    if isinstance(argument, Prepared):
        return f"{_annotation(unprepared(argument))} | {argument.by.wrapper}"
    if isinstance(argument, Tensor):
        parts = " | Sequence[torch.Tensor]" * (argument.parts > 1)
        return f"torch.Tensor{parts}{' | None' * argument.optional}"
    return "dict[str, torch.Tensor]"


class _Checks:
    def __init__(self, lines: Lines, signature: Signature, shapes: Shapes) -> None:
        self._lines, self._signature, self._shapes = lines, signature, shapes
        # What later arguments must share: the device, and the lengths of the parts of an axis.
        self._device = "device" if not signature.tensors else None
        if signature.method_with is not None:
            self._device = "self.device"
        self._parts: dict[str, str] = {}

    def write(self) -> None:
        """A call that needs gradients leaves before anything is prepared, which would lose them."""
        signature, later = self._signature, {}
        for name, argument in signature.arguments.items():
            if isinstance(argument, Tensor):
                self._tensor(name, argument, argument.optional)
            elif isinstance(argument, Group):
                self._group(self._lines, name, argument)
            elif isinstance(argument, Prepared) and signature.gradients:
                later[name] = argument
            elif isinstance(argument, Prepared):
                self._prepared(name, argument.by)
        if out := signature.out:
            self._tensor(out, signature.results[out], optional=True)
        if signature.gradients:
            body = gradients.branch(self._lines, signature)
            for name, argument in later.items():
                group = unprepared(argument)
                assert isinstance(group, Group)
                body.call("_check_unprepared(", [f'"{name}"', name])
                self._group(body, name, group)
            gradients.write_call(body, signature)
        for name, argument in later.items():
            self._prepared(name, argument.by)

    def _group(self, lines: Lines, name: str, group: Group) -> None:
        items = [f'"{name}"', name, group.constant, dtype_of(group.dtypes), self._device or "None"]
        self._many(lines, name).call(f"{name} = _checked_group(", items)

    def _many(self, lines: Lines, name: str) -> Lines:
        """Where to check several tensors as one argument."""
        allows = f"with torch.no_grad():  # {name} may require grad"
        return lines.under(allows if self._signature.has_gradient(name) else None)

    def _tensor(self, name: str, tensor: Tensor, optional: bool) -> None:
        signature, shapes = self._signature, self._shapes
        lines = self._lines.under(f"if {name} is not None:" if optional else None)
        converts = signature.coerce and tensor.role != "index"
        dtype = "None" if converts or tensor.others != "refused" else dtype_of(tensor.dtypes)
        device = "None" if signature.coerce else self._device or "None"
        is_known = name not in shapes.conditions and len(tensor.shapes) == 1
        items = [f'"{name}"', name, dtype, shapes.of(tensor) if is_known else "None", device]
        if tensor.parts > 1:
            items.append(f"most={tensor.parts}")
            self._many(lines, name).call(f"{name} = _checked_parts(", items)
            self._same_parts(lines, name, tensor)
            return
        while items[-1] == "None":
            items.pop()
        lines.call("_check(", [*items, "differentiable=True" * signature.has_gradient(name)])
        if name in shapes.conditions:
            lines.chain("if", [each.fails for each in shapes.conditions[name]], "or", ":")
            lines.body().call("raise _wrong_shape(", [*items[:2], *shapes.described[name]])
        elif not is_known:
            either = [shapes.of(tensor, index) for index in range(len(tensor.shapes))]
            lines.call(f"if {name}.shape not in (", either, "):")
            lines.body().call("raise _wrong_shape(", [*items[:2], *shapes.items(tensor)])
        if tensor.others == "real":
            lines.call("_check_real(", items[:2])
        self._device = self._device or f"{name}.device"

    def _same_parts(self, lines: Lines, name: str, tensor: Tensor) -> None:
        first = self._parts.setdefault(tensor.shapes[0][0].name, name)
        if first != name:
            lines.call("_check_lengths(", [f'"{name}"', name, f"_lengths({first})"])
        elif tensor.equal_parts:
            lines.call("_check_lengths(", [f'"{name}"', name, f"[len({name}[0])] * len({name})"])

    def _prepared(self, name: str, maker: Signature) -> None:
        ((field, result),) = maker.results.items()
        known = [dtype_of(result.dtypes), Shapes(maker).of(result), self._device or "None"]
        held = self._lines.under(f"if isinstance({name}, {maker.wrapper}):")
        held.call("_check(", [f'"{name}"', f"{name}.{field}", *known])
        self._lines.under("else:").add(f"{name} = {maker.name}({name}, device={self._device})")


def _call(lines: Lines, signature: Signature) -> None:
    arguments, tensors = [], []
    for name, argument in signature.arguments.items():
        if isinstance(argument, Held):
            arguments.append(f"self._{name}")
        elif isinstance(argument, Scalar):
            arguments.append(dispatch.number(name, argument))
        else:
            field = next(iter(argument.by.results)) if isinstance(argument, Prepared) else None
            arguments.append(f"{name}.{field}" if field else name)
            tensors.append("*" * dispatch.is_list(argument) + arguments[-1])
    out, direct = signature.out, f"_{signature.name}"
    tested = [*tensors, out] if out else tensors
    eager = [f"_is_eager({', '.join(tested)})"]
    if len(eager[0]) > LINE_LENGTH - 16:
        lines.call("is_eager = _is_eager(", tested)
        eager = ["is_eager"]

    if out:
        lines.chain("if", eager, "and", ":")
        lines.body().call(f"return {direct}(", [*arguments, out])
        first, *others = ["result", *list(signature.results)[1:]]
        lines.call(f"{', '.join([first, *others])} = {direct}_operator(", arguments)
        lines.add(", ".join([f"return result if {out} is None else {out}.copy_(result)", *others]))
        return
    choice = [direct, f"if {' and '.join(eager)}", f"else {direct}_operator"]
    lines.chain("call =", choice, "")
    if signature.wrapper:
        spread = "*" * (len(signature.results) > 1)
        lines.call(f"return {signature.wrapper}({spread}call(", arguments, "))")
    else:
        lines.call("return call(" if signature.results else "call(", arguments)
        if signature.returned and not signature.results:
            lines.add(f"return {', '.join(signature.returned)}")
