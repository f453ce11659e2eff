"""Names the classes that keep a model from the loop, since no part stands for them."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import nn

from ..parts import Table, find
from .walk import Walk

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential, nn.Identity)
_ADVICE = "kgen's docs/own-architectures.md shows how to describe them"


class Missing:
    """Of one model. As text, it is the last section of a patch's report."""

    def __init__(self, paths: Mapping[type, str]) -> None:
        self.paths = paths  # of the first module of each class
        self.hints: Callable[[], Mapping[type, str]] = dict  # only a reader should wait for them

    def __str__(self) -> str:
        lines, hints = [f"no part stands for these classes; {_ADVICE}"], self.hints()
        for kind, path in self.paths.items():
            place = re.sub(r"(?<=\.)\d+\b", "*", path) or "the model"
            hint = f"; try the part of {hints[kind]}" if kind in hints else ""
            lines.append(f"  {place}: {kind.__name__}{hint}")
        return "\n".join(lines)


def swap_all(walk: Walk) -> None:
    """It swaps nothing. A trainer may have given the modules classes of its own."""
    table = walk.context.table
    for model in () if walk.training else filter(_is_decoder, walk.names):
        paths: dict[type, str] = {} if find(table, model) else {type(model): walk.names[model]}
        for layer in _layers(model):
            for module in _without_parts(layer, table):
                paths.setdefault(type(module), walk.names[module])
        if paths:
            walk.patch.missing.append(Missing(paths))


def _is_decoder(model: Any) -> bool:
    generates = all(hasattr(type(model), name) for name in ("generate", "base_model_prefix"))
    return generates and not getattr(model.config, "is_encoder_decoder", False)


def _layers(model: Any) -> Any:
    """The list with the most weights, in the language model if it has towers beside that."""
    try:
        lists = _lists(model.get_decoder())
    except AttributeError:  # from a model's own code
        lists = []
    lists = lists or _lists(model)  # some call their head the decoder
    return max(lists, key=lambda each: sum(p.numel() for p in each.parameters()), default=())


def _lists(module: Any) -> list[nn.ModuleList]:
    return [each for each in module.modules() if isinstance(each, nn.ModuleList)]


def _without_parts(module: Any, table: Table) -> Iterator[nn.Module]:
    """A part answers for the modules within its own."""
    if module is None or find(table, module):
        return
    if type(module) not in _CONTAINERS:
        yield module
    for child in module.children():
        yield from _without_parts(child, table)
