"""Tries the parts of the known architectures on the classes that have none."""

import functools
import warnings
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from ..ffn import FeedForward
from ..ffn.experts import Experts, Router
from ..layer import Layer
from ..mixers import Mixer
from ..norm import RMSNorm
from ..parts import Binder, Part, Table, find
from .context import Context
from .walk import Walk

_KINDS = (RMSNorm, Mixer, FeedForward, Layer)
# These bind only within a mixture, so they are tried with it.
_WITHIN_A_MIXTURE = {"gate": Router, "router": Router, "experts": Experts}
_NO_KERNELS: Any = None  # probes run none

Trial = dict[type, str]  # for some classes, the full name of one whose part they take


def swap_all(walk: Walk) -> None:
    """It swaps nothing, and leaves the trials until the report is read."""
    for missing in walk.patch.missing:
        modules = [weakref.ref(walk.model.get_submodule(path)) for path in missing.paths.values()]
        missing.hints = functools.cache(functools.partial(_hints, modules, walk.context.table))


def _hints(modules: list[Any], table: Table) -> Mapping[type, str]:
    """Inner modules come first, since the parts of the outer ones bind them."""
    alive = [module for each in modules if (module := each()) is not None]
    found: Trial = {}
    norm = None
    for module in sorted(alive, key=lambda module: len(list(module.modules()))):
        for trial in _trials(module, table):
            if part := _fitted(module, _with(table, found | trial), norm):
                found |= trial
                norm = part if isinstance(part, RMSNorm) else norm
                break
    return {kind: name.rpartition(".")[2] for kind, name in found.items()}


def _trials(module: Any, table: Table) -> Iterator[Trial]:
    """Each part once, and Llama's first, since they are the defaults."""
    seen = []
    for name in sorted(table, key=lambda name: ".llama." not in name):
        if not isinstance(table[name], _KINDS):
            continue
        trial, home = {type(module): name}, name.rpartition(".")[0]
        for child, kind in _WITHIN_A_MIXTURE.items():
            inner = module._modules.get(child)
            beside = (n for n in table if isinstance(table[n], kind) and n.startswith(f"{home}."))
            if inner is not None and not find(table, inner) and (own := next(beside, None)):
                trial[type(inner)] = own
        if (parts := [(type(table[n]), vars(table[n])) for n in trial.values()]) not in seen:
            seen.append(parts)
            yield trial


def _with(table: Table, trial: Trial) -> Table:
    borrowed = {f"{kind.__module__}.{kind.__name__}": table[name] for kind, name in trial.items()}
    return {**table, **borrowed}


def _fitted(module: Any, table: Table, norm: Part | None) -> Part | None:
    """The bound part, if it passes its probes. A branch gets `norm`, as from its layer."""
    binder, context = Binder(module, table, ranks=1), Context(_NO_KERNELS, table)
    is_branch = isinstance(find(table, module), Mixer | FeedForward)
    try:
        with warnings.catch_warnings(action="ignore"):
            part = binder.bind(Part, *((norm, 1.0) if is_branch else ()))
            for path, each in binder.binding.parts.items():
                context.probe(module.get_submodule(path), each)
    except Exception:  # a part that was written for another class may fail in any way
        return None
    is_whole = all(path in binder.binding.claims for path, _ in module.named_modules())
    return part if is_whole else None
