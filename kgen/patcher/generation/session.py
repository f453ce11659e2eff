"""A decode step with memory of its own, so that a CUDA graph can replay it."""

from collections import Counter
from functools import partial
from typing import Any

import torch

from .. import shards
from ..anatomy import Parts
from ..kernels import Launch
from . import caches, prompt
from .angles import STEPS, Angles, has_state
from .decoder import Attention, Decoder, Inspected
from .graphs import Graph, Pool
from .padding import Padding


class Session:
    """It holds no weights. Its `key` says where they lay, and all else that its graphs rely on."""

    def __init__(
        self,
        decoder: Decoder,
        seen: Inspected,
        batch: int,
        capacity: int,
        key: object,
        pool: Pool | None = None,
    ) -> None:
        self._decoder, self.capacity, self.key = decoder, capacity, key
        like, sizes = seen.norm_weight, decoder.sizes
        self._angles = Angles(decoder, {each.rope for each in seen.attentions}, batch, like)
        self._nothing = like.new_empty(batch, sizes.local_heads[1], 0, sizes.head_dim)
        self._tokens = like.new_zeros(batch, dtype=torch.int64)
        windows = {each.window for each in seen.attentions}
        self._starts = {window: like.new_zeros(batch, dtype=torch.int32) for window in windows}
        self._counters = like.new_zeros(2, batch, dtype=torch.int32)  # lengths, and table entries
        self._first_entries = torch.arange(batch, device=like.device) * STEPS
        self.pool = _pool_for(seen, pool)
        self._graph = Graph(decoder.kernels, like, self.pool)
        self._readers: dict[int, prompt.Reader] = {}
        self._rings: list[caches.Pair] = []
        self._padding: Padding | None = None
        self._rope_has_state = has_state(seen)
        self.length = self._angles_left = 0

    @property
    def nbytes(self) -> int:
        return sum(ring.nbytes for pair in self._rings for ring in pair)

    @property
    def can_undo_step(self) -> bool:
        """Whether the next step would change nothing outside this session."""
        return self._angles_left > 0 or not self._rope_has_state

    def load(self, cache: Any, padding: Padding | None, positions: torch.Tensor) -> None:
        """Take over a cache's tokens. `positions` are those of the first step."""
        self.length, self._angles_left, self._positions = cache.get_seq_length(), 0, positions
        self._padding = padding
        for window, starts in self._starts.items():
            if padding is None:
                starts.zero_()
            else:
                starts.copy_(padding.starts(self.length + 1, window))
        batch, heads, _, width = self._nothing.shape
        try:
            for index, slots in enumerate(caches.slots(cache, self.capacity)):
                layer = cache.layers[index]
                if index == len(self._rings):
                    keys = self._nothing.new_empty(batch, heads, slots, width)
                    self._rings.append((keys, torch.empty_like(keys)))
                if self.length:
                    caches.take(layer, self.length, self._rings[index], padding)
                    layer.keys = layer.values = self._nothing  # which frees their memory
                elif caches.is_passed_in(cache) and not layer.is_initialized:
                    layer.lazy_initialization(*self._rings[index])  # `unload` may lack the memory
        except BaseException:  # most likely there is no memory left
            self.unload(cache, self.length, keep=False)
            raise

    def unload(self, cache: Any, length: int, keep: bool) -> bool:
        """Give the cache its first `length` tokens. Returns whether it could `keep` its own."""
        layers = cache.layers if length else ()
        left = [
            (layer, pair)
            for layer, pair in zip(layers, self._rings, strict=False)
            if layer.keys is None or layer.keys.numel() == 0
        ]
        kept, self._rings = self._rings if keep else [], []
        try:
            while left:
                caches.give_back(left[-1][0], length, left[-1][1], self._padding)
                left.pop()
        except torch.OutOfMemoryError:
            return False
        finally:
            for layer, pair in left:
                caches.give_back(layer, length, pair, self._padding, in_place=True)
            self._padding = None
        self._rings = kept
        return keep

    def release(self) -> None:
        """Free its graphs and its KV cache now, even if a traceback still refers to it."""
        for graph in (self._graph, *(reader.graph for reader in self._readers.values())):
            graph.release()
        self._rings = []

    def read(
        self,
        seen: Inspected,
        input_ids: torch.Tensor,
        position_ids: torch.Tensor,
        calls: Counter[str],
    ) -> torch.Tensor:
        """The logits after a prompt, whose keys and values go into the empty caches."""
        batch, tokens = input_ids.shape
        if (padded := prompt.padded_length(batch, tokens)) is None or self.pool is None:
            reader = prompt.Reader(self._decoder, seen, (batch, tokens), pool=None)
        else:
            if padded not in self._readers:
                self._readers[padded] = prompt.Reader(
                    self._decoder, seen, (batch, padded), self.pool
                )
            reader = self._readers[padded]
        logits = reader.read(seen, self._rings, input_ids, position_ids, calls)
        self.length = tokens
        return logits

    def step(
        self, seen: Inspected, tokens: torch.Tensor, steps_left: int, calls: Counter[str]
    ) -> torch.Tensor:
        """The logits after these tokens, in memory that the next step writes again."""
        if self._angles_left == 0:
            self._angles_left = self._angles.fill(seen, self._positions, steps_left)
            self._positions = self._positions + self._angles_left
            self._counters[0], self._counters[1] = self.length, self._first_entries - 1
        for window, starts in self._starts.items():
            if self._padding and self._padding.moves_start(self.length + 1, window):
                starts.copy_(self._padding.starts(self.length + 1, window))
        torch.clamp(tokens, min=0, out=self._tokens)  # a failed draw is -1, and is reported later
        logits = self._graph.run(partial(self._run, seen), calls)
        self.length, self._angles_left = self.length + 1, self._angles_left - 1
        return logits

    def _run(self, seen: Inspected, launch: Launch) -> torch.Tensor:
        # Attention reads these early. The embedding is an ordinary launch, so they are settled.
        lengths, entries = self._counters.add_(1)

        def attend(index: int, parts: Parts, attention: Attention, qkv: torch.Tensor) -> Any:
            cache = (*self._rings[index], self._starts[attention.window], lengths)
            turns = (entries, *self._angles.tables(attention.rope), *parts.head_norms)
            options = {"window": attention.window, "soft_cap": attention.soft_cap}
            scale = parts.layer.self_attn.scaling
            return launch("attention", qkv, *cache, *turns, scale, **options)[0].flatten(1)

        x = self._decoder.hidden_states(launch, seen, self._tokens, attend)
        return self._decoder.logits(launch, seen, x)


def _pool_for(seen: Inspected, last: Pool | None) -> Pool | None:
    """None where the steps cannot be captured."""
    like = seen.norm_weight
    if not (like.is_cuda and shards.can_be_captured(seen.group)):
        return None
    return last if last and last.device == like.device else Pool(like.device)
