"""The host code that follows from a family's signatures, as the base template places it."""

from kgen.codegen.entry import dispatch, fast_path, gradients, public, warmup
from kgen.kit.formatting import tuple_of
from kgen.kit.signature import Group
from kgen.specs.spec import Spec


class EntryPoints:
    def __init__(self, spec: Spec) -> None:
        self._spec, self._signatures = spec, spec.signatures

    def __bool__(self) -> bool:
        return bool(self._signatures)

    @property
    def first_argument(self) -> str:
        return next(iter(self._signatures[0].arguments))

    @property
    def sizes(self) -> str:
        """A constant for each fixed axis."""
        sizes = {name: size for each in self._signatures for name, size in each.sizes.items()}
        return "".join(f"{name} = tl.constexpr({size})\n" for name, size in sizes.items())

    @property
    def types(self) -> list[str]:
        """The shapes of each group of tensors, and the classes that results come in."""
        arguments = (a for each in self._signatures for a in each.arguments.values())
        groups = [_shapes(argument) for argument in arguments if isinstance(argument, Group)]
        return [*dict.fromkeys(groups), *(public.wrapper(s) for s in self._signatures if s.wrapper)]

    @property
    def functions(self) -> list[str]:
        return [public.function(each) for each in self._signatures if each.method_with is None]

    def method(self, name: str) -> str:
        """Indented for its class, which the template writes."""
        return public.function(next(each for each in self._signatures if each.name == name))

    @property
    def warmup(self) -> str:
        return warmup.function(self._signatures, self._spec.stages)

    @property
    def helpers(self) -> list[str]:
        parts = (fast_path.test, dispatch.functions, gradients.functions)
        return [text for each in self._signatures for part in parts for text in part(each)]

    @property
    def operators(self) -> str:
        family = self._spec.family.name
        parts = (dispatch.registration, gradients.registration)
        texts = (part(each, family) for each in self._signatures for part in parts)
        return "\n".join(filter(None, texts))

    @property
    def backward_template(self) -> str | None:
        is_needed = any(each.gradients for each in self._signatures)
        return self._spec.family.backward_template if is_needed else None


def _shapes(group: Group) -> str:
    rows = (
        f'    "{key}": {tuple_of([*map(str, shape)])},\n' for key, shape in group.shapes.items()
    )
    return f"{group.constant} = {{\n{''.join(rows)}}}"
