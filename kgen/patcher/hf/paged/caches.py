"""Moves the tokens of pages into transformers' cache."""

from collections.abc import Mapping
from typing import Any

from ...engine import Snapshot
from ...engine.paged.memory import Memory
from ...engine.paged.runner import PagedDecoder, to_device
from ...engine.paged.table import PageTable
from ...paged_batch import Paging
from ..context import adapter


def unload(
    memory: Memory,
    model: Snapshot,
    paged: PagedDecoder,
    tables: Mapping[Paging, PageTable],
    lengths: Any,
    cache: Any,
    length: int,
) -> None:
    """Each row's first `lengths` tokens, padded to `length`. The memory has no pages then."""
    device = model.like.device
    held = [cache.layers[module.layer_idx] for _, module, _ in model.mixers]
    lengths, memory.key = to_device(lengths, device).long(), None
    layers = zip(paged.mixers, memory.pagings, memory.states, held, strict=True)
    for mixer, paging, pages, layer in layers:
        table = to_device(tables[paging].entries, device).long()
        state, pages.tensors = mixer.unpaged(pages, table, lengths, length), ()
        adapter(mixer.mixer.kind, "cache").give_back(layer, length, state, None)
