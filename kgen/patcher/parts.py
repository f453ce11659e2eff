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
    """A module finds its own parameters only after a failed search, which takes a microsecond."""
    found = module._parameters
    return found[name] if name in found else getattr(module, name, None)


class Claim(NamedTuple):
    """What the kernels rely on in one module."""

    steps: tuple[str, ...]  # the way to it
    settings: Sequence[str]  # attributes that must not change
    weights: Sequence[str]  # tensors that must be in the activations' dtype
    others: Sequence[str]  # and those that need not
    is_called: bool  # its own code runs, and no kernel in its place


@dataclass
class Binding:
    """All that parts have said of a module and of those within it."""

    claims: dict[str, Claim] = field(default_factory=dict)  # by path
    parts: dict[str, Part] = field(default_factory=dict)  # likewise
    kernels: dict[str, str] = field(default_factory=dict)  # the use of each request
    loop_kernels: dict[str, str] = field(default_factory=dict)  # which only `generate` needs
    is_sharded: bool = False

    def modules(self, module: Any) -> list[Any]:
        """Those that are claimed, itself first."""
        return [_reach(module, claim.steps) for claim in self.claims.values()]

    def tensors(self, module: Any) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """The weights and the others, as the module has them now."""
        weights, others = [], []
        for claim in self.claims.values():
            if claim.weights or claim.others:
                owner = _reach(module, claim.steps)
                weights += [tensor(owner, name) for name in claim.weights]
                others += [tensor(owner, name) for name in claim.others]
        if self.is_sharded:
            weights = [getattr(each, "_local_tensor", each) for each in weights]
        return weights, others

    def fallback_reason(self, module: Any) -> str | None:
        for path, part in self.parts.items():
            if reason := part.fallback_reason(_reach(module, self.claims[path].steps)):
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
        steps, module = tuple(filter(None, self.path.split("."))), self.module
        held = ([n for n in names if tensor(module, n) is not None] for names in (weights, others))
        known = [name for name in settings if hasattr(module, name)]
        self.binding.claims[self.path] = Claim(steps, known, next(held), next(held), is_called)

    def kernel(self, family: str, use: str = "", in_loop: bool = False, **parameters: Any) -> str:
        """Ask for a kernel, and get the request that launches it. `use` goes into a manifest."""
        wanted = request(family, **parameters)
        kernels = self.binding.loop_kernels if in_loop else self.binding.kernels
        kernels.setdefault(wanted, f"{self.path}: {use}".strip(": "))
        return wanted


def _reach(module: Any, steps: Sequence[str]) -> Any:
    for step in steps:
        module = module._modules[step]
    return module
