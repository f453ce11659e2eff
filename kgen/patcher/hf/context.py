"""What the swaps of one patch share, and the checks between a bound part and its module."""

import functools
import importlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from .. import probes
from ..errors import UnsupportedError
from ..kernels import Kernels, KernelSet, Source
from ..parts import Binder, Binding, Part, Table, find
from . import guard

OTHER_DTYPE = "its weights are not in the dtype that it must compute in"
_PLAIN_TYPES = (bool, int, float, str, type(None))


class Context:
    """It holds no module."""

    def __init__(self, source: Source, table: Table) -> None:
        self.kernels, self.table = Kernels(source), table
        self.generate: Any = None  # optional features set these, for `hf.generation`
        self.adapters: Any = None
        self._mismatches: dict[Any, str | None] = {}

    def part_of(self, module: Any) -> Any:
        return find(self.table, module)

    def binder(self, module: Any, ranks: int | None = None) -> Binder:
        return Binder(module, self.table, ranks)

    def kernel_set(self, uses: Mapping[str, str], dtype: torch.dtype) -> KernelSet:
        return KernelSet(self.kernels, {wanted: wanted for wanted in uses}, dtype)

    def require_plain(self, tensors: Iterable[torch.Tensor], offloaded: bool = False) -> None:
        guard.require_plain(tensors, offloaded)

    def watch(self, module: Any, binding: Binding, *replaced: str, **options: bool) -> guard.Watch:
        """The modules must run their packages' own code, and compute what their parts do."""
        claims = binding.claims
        guard.require_stock(*(module.get_submodule(p) for p in claims if not claims[p].is_called))
        settings = {path: claim.settings for path, claim in claims.items()}
        watch = guard.Watch(module, settings, replaced, **options)
        for path, part in reversed(binding.parts.items()):  # so that the innermost is named
            self.probe(module.get_submodule(path), part)
        return watch

    def probe(self, module: Any, part: Part, probe: Callable[[Any], None] | None = None) -> None:
        """Once for each kind of module."""
        if kind := getattr(part, "kind", None):
            probe = functools.partial(adapter(kind, "probe").probe, part)
        elif probe is None and type(part).probe is Part.probe:
            return
        if (key := (type(part), _kind_of(module))) not in self._mismatches:
            self._mismatches[key] = probes.mismatch(functools.partial(probe or part.probe, module))
        if difference := self._mismatches[key]:
            name = type(module).__name__
            raise UnsupportedError(f"{name} does not compute what kgen's kernels do: {difference}")


@functools.cache
def adapter(kind: str, job: str) -> Any:
    """For a kind of mixer, the module `forward`, `loop`, `cache` or `probe` of its folder here."""
    return importlib.import_module(f".{kind}.{job}", __package__)


def checked_tensors(binding: Binding, module: Any, x: Any) -> Sequence[torch.Tensor] | str:
    """Those that the kernels read. Or why these cannot stand in now, on activations like `x`."""
    weights, others = binding.tensors(module)
    if reason := guard.tensors(x, *weights, *others) or guard.dtypes(x):
        return reason
    dtype = guard.autocast_dtype(x) or x.dtype
    if x.dtype != dtype or any(weight.dtype != dtype for weight in weights):
        return OTHER_DTYPE
    return binding.fallback_reason(module) or weights + others


def _kind_of(module: Any) -> tuple[Any, ...]:
    """Its classes and their settings. What a layer's index scales would not show in the first."""
    state = vars(module)
    settings = tuple(
        (name, bool(value) if name == "layer_idx" else value)
        for name, value in state.items()
        if type(value) in _PLAIN_TYPES and name != "order_digest"
    )
    act = repr(guard.setting(module, "act")) if "act" in state else None
    children = tuple(_kind_of(child) for child in module._modules.values() if child is not None)
    tensors = (*module._parameters, *module._buffers)
    return type(module), id(state.get("config")), settings, act, tensors, children
