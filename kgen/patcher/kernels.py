"""The kernels that a patch runs, each found when it is first needed."""

import itertools
import json
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Protocol

import torch

from . import tracing
from .guard import UnsupportedError

Launch = Callable[..., torch.Tensor]  # runs the kernel that has a role, which is its first argument
# A vendored file may set these as it likes, since it then still computes what was asked for.
FREE_PARAMETERS = ("coerce", "batch_invariant")
_serial = itertools.count()


@dataclass(frozen=True)
class Found:
    name: str
    run: Callable[..., Any]
    module: ModuleType | None = None  # for its other entry points
    format: int = 2  # of its file. Before 2, a GEMM takes one weight and TriMul has only `run`


class Source(Protocol):
    def find(self, family: str, **parameters: Any) -> Found:
        """Raises UnsupportedError if there is no such kernel."""


def request(family: str, **parameters: Any) -> str:
    """What a module needs whatever its dtypes. As text, it stays a constant in torch.compile."""
    return json.dumps({"family": family, **parameters})


class Kernels:
    """Dtypes are not known before a call: autocast and `model.to` change them."""

    def __init__(self, source: Source) -> None:
        self._source, self._handle = source, tracing.handle_of(self)
        self._slots: dict[tuple[Any, ...], str] = {}
        self.mismatches: dict[Hashable, str | None] = {}  # what probes found, by the kind of part

    def get(self, wanted: str, **dtypes: torch.dtype) -> Found | str:
        """The kernel, or why there is none."""
        slot = tracing.call(self._handle, "_slot", wanted, *dtypes.items())
        found: Found | str = getattr(self, slot)
        return found

    def require(self, wanted: str, **dtypes: torch.dtype) -> Found:
        found = self.get(wanted, **dtypes)
        if isinstance(found, str):
            raise UnsupportedError(found)
        return found

    def _slot(self, wanted: str, *dtypes: tuple[str, torch.dtype]) -> str:
        """The attribute that holds a kernel."""
        key = (wanted, *dtypes)
        if key not in self._slots:
            parameters = json.loads(wanted) | {n: str(d).removeprefix("torch.") for n, d in dtypes}
            try:
                found: Found | str = self._source.find(**parameters)
            except UnsupportedError as reason:
                found = str(reason)
            slot = f"kernel_{next(_serial)}"
            setattr(self, slot, found)
            self._slots[key] = slot
        return self._slots[key]


class KernelSet:
    """Kernels that work together in one dtype, by their roles."""

    def __init__(self, kernels: Kernels, entries: Mapping[str, Any], dtype: torch.dtype) -> None:
        self._kernels, self._entries, self.dtype = kernels, entries, dtype
        self._requests = tuple((role, request(**entry)) for role, entry in entries.items())
        self._usual = {role: kernels.require(each, dtype=dtype) for role, each in self._requests}
        self.names = _names(self._usual)

    def names_in(self, dtype: torch.dtype) -> str:
        found = self.found(dtype)
        return "" if isinstance(found, str) else _names(found)

    def joined(self, entries: Mapping[str, Any]) -> "KernelSet":
        return KernelSet(self._kernels, {**self._entries, **entries}, self.dtype)

    def found(self, dtype: torch.dtype) -> dict[str, Found] | str:
        """All of them, or why one is missing."""
        if dtype == self.dtype:
            return self._usual
        found = {}
        for role, wanted in self._requests:
            kernel = self._kernels.get(wanted, dtype=dtype)
            if isinstance(kernel, str):
                return kernel
            found[role] = kernel
        return found

    def launcher(self, dtype: torch.dtype, count: Callable[[str], None]) -> Launch | str:
        found = self.found(dtype)
        if isinstance(found, str):
            return found

        def launch(role: str, /, *arguments: Any, **keywords: Any) -> Any:
            count(found[role].name)
            return found[role].run(*arguments, **keywords)

        return launch


def _names(kernels: Mapping[str, Found]) -> str:
    return ", ".join(dict.fromkeys([found.name for found in kernels.values()]))
