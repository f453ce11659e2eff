"""The kernels that a patch runs, each found when it is first needed."""

import itertools
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Protocol

import torch

from . import tracing
from .errors import UnsupportedError

Entry = dict[str, Any]  # as in a manifest, but for its dtype
Launch = Callable[..., Any]  # runs a kernel, whose request is its first argument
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
    """An entry as text, which stays a constant in torch.compile."""
    return json.dumps({"family": family, **parameters})


class Kernels:
    """Dtypes are not known before a call: autocast and `model.to` change them."""

    def __init__(self, source: Source) -> None:
        self._source, self._handle = source, tracing.handle_of(self)
        self._slots: dict[tuple[Any, ...], str] = {}

    def get(self, wanted: str, **dtypes: torch.dtype) -> Found | str:
        """The kernel, or why there is none."""
        slot = tracing.call(self._handle, "_slot", wanted, *dtypes.items())
        found: Found | str = getattr(self, slot)
        return found

    def require(self, wanted: str, **dtypes: torch.dtype) -> Found:
        if isinstance(found := self.get(wanted, **dtypes), str):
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
    """Kernels that work together in one dtype."""

    def __init__(self, kernels: Kernels, served: Mapping[str, str], dtype: torch.dtype) -> None:
        """`served` has, for each request of a part, that of the kernel which serves it."""
        self._kernels, self._served, self.dtype = kernels, tuple(served.items()), dtype
        self._usual = {key: kernels.require(each, dtype=dtype) for key, each in self._served}
        self.names = names_of(self._usual)

    def found(self, dtype: torch.dtype) -> dict[str, Found] | str:
        """All of them, or why one is missing."""
        if dtype == self.dtype:
            return self._usual
        found = {}
        for key, wanted in self._served:
            if isinstance(kernel := self._kernels.get(wanted, dtype=dtype), str):
                return kernel
            found[key] = kernel
        return found


def launcher(found: Mapping[str, Found], count: Callable[[str], None]) -> Launch:
    def launch(wanted: str, /, *arguments: Any, entry_point: str = "", **keywords: Any) -> Any:
        count((kernel := found[wanted]).name)
        run = getattr(kernel.module, entry_point) if entry_point else kernel.run
        return run(*arguments, **keywords)

    return launch


def names_of(found: Mapping[str, Found]) -> str:
    return ", ".join(dict.fromkeys([kernel.name for kernel in found.values()]))
