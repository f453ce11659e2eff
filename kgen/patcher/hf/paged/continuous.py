"""transformers' continuous batching, with its scheduler and its cache, and with our forward."""

import contextlib
import copy
import sys
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from ...engine.paged.runner import Runner, logits
from ...engine.session import pool_for
from ...report import Patch
from . import block_cache
from .changes import graph_key

ENTRY_POINT = "init_continuous_batching"
_MAKERS = ("_get_batch_processor", "_create_batch_processor")  # the second is the older name
_UTILITIES = "transformers.generation.continuous_batching.utils"


def take_over(patch: Patch, manager: Any, inspect: Callable[..., Any], wants_sync: bool) -> None:
    """`inspect` gives a model's snapshot, its paged decoder and its Changes, or else a reason."""
    if "_generation_step" in vars(manager) or manager.batch_processor is not None:
        return
    with _own_attention(manager):
        found: Any = inspect(patch, manager.model)
    settings = manager.continuous_batching_config
    maker = next((name for name in _MAKERS if hasattr(manager, name)), None)
    reason = (
        found
        if isinstance(found, str)
        else block_cache.fallback_reason(found[0], found[1], settings)
    )
    if reason or maker is None:
        return patch.count_fallback(manager.model, reason or "its continuous batching is unknown")
    # Our graphs take the place of its own, and the GPU then need not wait for its scheduler.
    settings.use_cuda_graph, settings.max_blocks_per_request = (False, False), 0
    settings.varlen_compile_config = settings.decode_compile_config = None
    settings.use_async_batching = manager.model.device.type == "cuda" and not wants_sync
    weak = weakref.proxy(manager)  # a cycle would keep its cache, which fills the GPU
    vars(manager)[maker] = partial(_processor, getattr(type(manager), maker), weak, patch, inspect)
    manager._generation_step = lambda: (own := weak.batch_processor)._generation_step(own.forward)


def _processor(make: Any, manager: Any, patch: Patch, inspect: Callable[..., Any]) -> Any:
    model, manager.model = manager.model, _NeedsNoMask(manager.model)
    # It calls the model to size its cache. Those calls are none of the user's.
    strict, fallbacks, patch.strict = patch.strict, patch.fallbacks, False
    patch.fallbacks = fallbacks.copy()
    try:
        processor = make(manager)
    finally:
        manager.model, patch.strict, patch.fallbacks = model, strict, fallbacks
    if not hasattr(processor, "forward"):
        processor.forward = _Forward(patch, manager, processor.cache, inspect)
        inputs = processor.inputs_and_outputs
        own = partial(type(inputs).prepare_batch_tensors, weakref.proxy(inputs))
        inputs.prepare_batch_tensors = partial(processor.forward.prepare, own)
    return processor


class _NeedsNoMask:
    """A model, but for its config. Masks over the whole cache would take gigabytes."""

    def __init__(self, model: Any) -> None:
        self._model, self.config = model, copy.deepcopy(model.config)
        self.config._attn_implementation = "flash_attention_2"

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._model(*arguments, **keywords)


class _Forward:
    """In the place of the model, for one batch after another."""

    def __init__(self, patch: Patch, manager: Any, cache: Any, inspect: Callable[..., Any]) -> None:
        self._patch, self._manager, self._cache, self._inspect = patch, manager, cache, inspect
        self._found: Any = "it is not inspected yet"
        self._key: object = None
        self._blocks: Any = None

    def _supports_logits_to_keep(self) -> bool:
        return True

    def prepare(self, own: Callable[..., None], requests_in_batch: Any, **keywords: Any) -> None:
        """With nothing to read, `own` lists no place of any earlier token."""
        with _own_attention(self._manager):
            self._refresh()
        if isinstance(self._found, str):
            self._patch.count_fallback(self._manager.model, self._found)
        else:
            self._counts = np.array([each.query_length for each in requests_in_batch])
            self._sequences = self._blocks.sequences(requests_in_batch, self._counts)
            keywords["max_kv_read"] = 0
        own(requests_in_batch, **keywords)

    def __call__(self, **batch: Any) -> Any:
        if isinstance(self._found, str):
            return self._manager.model(**_with_mask(self._manager.model, batch))
        model, ids, calls = self._found[0], batch["input_ids"][0], self._patch.calls
        if len(ids) == len(self._counts):
            hidden = self._runner.step(model, ids, self._sequences, calls)
        else:
            hidden = self._runner.prefill(model, ids, self._sequences, self._counts, None, calls)
        wanted = hidden.index_select(0, batch["logits_indices"])
        return SimpleNamespace(logits=logits(model, wanted, calls)[None])

    def _refresh(self) -> None:
        """Between two batches, a server's user may change the model or move the cache."""
        if not (isinstance(self._found, str) or self._found[2].has_any() or self._blocks.has_moved):
            return
        self._found = self._inspect(self._patch, self._manager.model)
        if isinstance(self._found, str):
            return
        model, paged, _ = self._found
        settings = self._manager.continuous_batching_config
        reason = block_cache.fallback_reason(model, paged, settings)
        if isinstance(blocks := reason or block_cache.read(self._cache, model, paged), str):
            self._found = blocks
        elif (key := (graph_key(model), blocks.address)) != self._key:
            self._key, self._blocks = key, blocks
            self._runner = Runner(blocks.states, pool_for(model, None), paged.compiled)


@contextlib.contextmanager
def _own_attention(manager: Any) -> Iterator[None]:
    """The user's, in the place of the one that the manager has chosen for the same result."""
    config = manager.model.config
    chosen = config._attn_implementation
    config._attn_implementation = (manager._original_attn_impl or chosen).removeprefix("paged|")
    try:
        yield
    finally:
        config._attn_implementation = chosen


def _with_mask(model: Any, batch: dict[str, Any]) -> dict[str, Any]:
    utilities = sys.modules[_UTILITIES]
    if not utilities.attn_mask_is_needed(model.config):
        return batch
    keys = batch["cu_seq_lens_k"]
    ends = [each.tolist() for each in (batch["cu_seq_lens_q"], *_values(keys))]
    shape, lowest = (1, 1, ends[0][-1], ends[1][-1]), torch.finfo(model.dtype).min
    mask = torch.full(shape, lowest, dtype=model.dtype, device=model.device)
    utilities.build_attention_mask(mask, *ends)
    return batch | {"attention_mask": mask} | ({"is_causal": False} if "is_causal" in batch else {})


def _values(found: Any) -> Any:
    return found.values() if isinstance(found, dict) else [found]
