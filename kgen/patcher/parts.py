"""What a part is, and how it binds to a module.

A part stands for one class of module. It reads a module's sizes once, names the kernels that it
needs, and computes the module's forward with them. It holds no module, so copies of a model can
share it.
"""

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

import torch

from .errors import UnsupportedError
from .kernels import request


class Part:
    dropouts: Sequence[str] = ()  # the module's attributes that hold a rate. No kernel drops

    def bind(self, *arguments: Any, **keywords: Any) -> None:
        """Given a Binder, read its module, claim what the kernels rely on, and ask for them."""

    def probe(self, module: Any) -> None:
        """Compare a small copy of the module with the kernels' formula, by way of `probes`."""

    def fallback_reason(self, module: Any) -> str | None:
        """Why the kernels would not give what the module gives now. It is asked for each call."""
        if self.dropouts and module.training and any(getattr(module, n) for n in self.dropouts):
            return "dropout is on"
        return None


P = TypeVar("P", bound=Part)
Table = Mapping[str, Part]  # by the full name of a class


def table_of(files: Iterable[ModuleType]) -> Table:
    """From each file's `PARTS`. A name without a dot is that of a class in the file's `MODULE`."""
    return {
        name if "." in name else f"{file.MODULE}.{name}": part
        for file in files
        for name, part in getattr(file, "PARTS", {}).items()
    }


def find(table: Table, module: object) -> Part | None:
    """Only for that very class: a subclass or a namesake may compute something else."""
    return table.get(f"{type(module).__module__}.{type(module).__name__}")


def tensor(module: Any, name: str) -> Any:
    """A module finds its own tensors only after a failed search, which takes a microsecond."""
    found = module._parameters
    found = found if name in found else module._buffers
    return found[name] if name in found else getattr(module, name, None)


class Paths:
    """Finds many modules within one, with a single lookup for each. Calls are bound by the host."""

    def __init__(self) -> None:
        self._places, self._steps = {"": 0}, list[tuple[int, str]]()

    def place(self, path: str) -> int:
        """Of that module in the list that `modules` gives."""
        if path not in self._places:
            parent, _, name = path.rpartition(".")
            self._steps.append((self.place(parent), name))
            self._places[path] = len(self._steps)
        return self._places[path]

    def modules(self, root: Any) -> list[Any]:
        """None stands for one that is gone."""
        found = [root]
        for parent, name in self._steps:
            found.append(None if found[parent] is None else found[parent]._modules.get(name))
        return found


class Claim(NamedTuple):
    """What the kernels rely on in one module."""

    settings: Sequence[str]  # attributes that must not change
    is_called: bool  # its own code runs, and no kernel in its place


class Binding:
    """All that parts have said of a module and of those within it."""

    def __init__(self) -> None:
        self.claims: dict[str, Claim] = {}  # by path
        self.parts: dict[str, Part] = {}  # likewise
        self.kernels: dict[str, str] = {}  # the use of each request
        self.loop_kernels: dict[str, str] = {}  # which only `generate` needs
        self.paths, self.is_sharded = Paths(), False
        # By their modules' places: tensors that must be in the activations' dtype, those that need
        # not, and the parts that may have a fallback reason.
        self.weights: list[tuple[int, str]] = []
        self.others: list[tuple[int, str]] = []
        self.asked: list[tuple[int, Part]] = []

    def tensors(self, module: Any) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """The weights and the others, as the module has them now."""
        modules = self.paths.modules(module)
        weights = [tensor(modules[place], name) for place, name in self.weights]
        if self.is_sharded:
            weights = [getattr(each, "_local_tensor", each) for each in weights]
        return weights, [tensor(modules[place], name) for place, name in self.others]

    def fallback_reason(self, module: Any) -> str | None:
        modules = self.paths.modules(module) if self.asked else []
        for place, part in self.asked:
            if reason := part.fallback_reason(modules[place]):
                return reason
        return None


@dataclass(frozen=True)
class Binder:
    """One module, while a part reads it."""

    module: Any
    table: Table
    ranks: int | None = None  # the GPUs that share its weights, unless those are to say so
    path: str = ""
    binding: Binding = field(default_factory=Binding)

    def __getitem__(self, path: str) -> "Binder":
        try:
            child = self.module.get_submodule(path)
        except AttributeError:
            raise UnsupportedError(f"its {type(self.module).__name__} has no {path}") from None
        return Binder(child, self.table, self.ranks, f"{self.path}.{path}".strip("."), self.binding)

    def part(self, kind: type[P]) -> P:
        """A copy of the module's part, which is yet to be bound."""
        if not isinstance(found := find(self.table, self.module), kind):
            name = f"{self.path or 'module'} is a {type(self.module).__name__}"
            raise UnsupportedError(f"its {name}, which has no part of the kind {kind.__name__}")
        part = self.binding.parts[self.path] = copy.copy(found)
        self.claim()
        if part.dropouts or type(part).fallback_reason is not Part.fallback_reason:
            self.binding.asked.append((self.binding.paths.place(self.path), part))
        return part

    def bind(self, kind: type[P], *arguments: Any) -> P:
        part = self.part(kind)
        part.bind(self, *arguments)
        return part

    def claim(
        self,
        *settings: str,
        weights: Sequence[str] = (),
        others: Sequence[str] = (),
        is_called: bool = False,
    ) -> None:
        """Those of these attributes that the module has. A change then keeps a call from them."""
        module, binding, place = self.module, self.binding, self.binding.paths.place(self.path)
        binding.claims[self.path] = Claim([n for n in settings if hasattr(module, n)], is_called)
        for names, held in ((weights, binding.weights), (others, binding.others)):
            found = ((place, name) for name in names if tensor(module, name) is not None)
            held += [each for each in found if each not in held]

    def kernel(self, family: str, use: str = "", in_loop: bool = False, **parameters: Any) -> str:
        """Ask for a kernel, and get the request that launches it. `use` goes into a manifest."""
        wanted = request(family, **parameters)
        kernels = self.binding.loop_kernels if in_loop else self.binding.kernels
        kernels.setdefault(wanted, f"{self.path}: {use}".strip(": "))
        return wanted
