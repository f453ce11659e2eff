"""How large a session is, and whether it stays, with its graphs, for the next call."""

from typing import Any, NamedTuple

import torch

from .. import shards
from . import caches, graphs
from .decoder import Decoder, Inspected
from .session import Session

_SPARE_SHARE = 1 / 16  # of the weights and the cache: the most room for later tokens
_KEPT_SHARE = 1 / 8  # of the weights: the largest session that stays
_FEWEST_STEPS = 16


class _Idle(NamedTuple):
    session: Session | None = None
    pool: graphs.Pool | None = None


class Store:
    """All calls of one model's `generate` share it, on any thread."""

    def __init__(self) -> None:
        self._idle: list[_Idle] = []

    def take(
        self, decoder: Decoder, seen: Inspected, cache: Any, shape: tuple[int, int], steps: int
    ) -> Session:
        """A session for the rows and tokens of `shape`, which up to `steps` more will follow."""
        try:
            session, pool = self._idle.pop()  # in one step, since another thread may want it too
        except IndexError:
            session, pool = _Idle()
        (batch, length), steps = shape, max(steps, 1)
        wanted, needed = key(decoder, seen, cache, batch), length + min(steps, _FEWEST_STEPS)
        if session is not None and session.key == wanted and session.capacity >= needed:
            return session
        return Session(decoder, seen, batch, _capacity(decoder, seen, shape, steps), wanted, pool)

    def put(self, session: Session, seen: Inspected, cache: Any, length: int) -> None:
        """The cache gets the session's first `length` tokens."""
        is_small, is_kept = session.nbytes <= _weight_bytes(seen) * _KEPT_SHARE, False
        try:
            # NCCL cannot destroy a process group while a graph holds its collectives.
            is_kept = session.unload(cache, length, keep=is_small and seen.group is None)
        finally:
            if seen.norm_weight.is_cuda:  # the next call may be on another stream
                torch.cuda.current_stream().synchronize()
            if not is_kept:
                session.release()
            self._idle[:] = [_Idle(session if is_kept else None, session.pool)]
            graphs.destroy_unused()


def key(decoder: Decoder, seen: Inspected, cache: Any, batch: int) -> object:
    """All that a session's graphs rely on."""
    like = seen.norm_weight
    return (
        [(weight.data_ptr(), weight.stride()) for weight in seen.weights],
        (decoder, batch, like.dtype, like.device, torch.is_inference_mode_enabled()),
        (seen.attentions, seen.multipliers, caches.slots(cache, 2**31)),
    )


def _capacity(decoder: Decoder, seen: Inspected, shape: tuple[int, int], steps: int) -> int:
    """The same on all ranks, since it decides which steps run ahead and which are captured."""
    (batch, length), sizes, like = shape, decoder.sizes, seen.norm_weight
    layer_bytes = 2 * batch * sizes.local_heads[1] * sizes.head_dim * like.itemsize
    weights_as_tokens = _weight_bytes(seen) / (layer_bytes * len(seen.layers))
    spare = max(int((weights_as_tokens + length) * _SPARE_SHARE), _FEWEST_STEPS)
    capacity = min(caches.rounded(length + steps), length + spare)
    return shards.largest([capacity], seen.group, like)[0]


def _weight_bytes(seen: Inspected) -> int:
    """A tied head is the embedding, and counts once."""
    return sum({weight.data_ptr(): weight.nbytes for weight in seen.weights}.values())
