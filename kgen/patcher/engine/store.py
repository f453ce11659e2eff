"""How large a session is, and whether it stays, with its graphs, for the next call."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from . import Snapshot, graphs
from .session import Session

_SPARE_SHARE = 1 / 16  # of the weights and the cache: the most room for later tokens
_KEPT_SHARE = 1 / 8  # of the weights: the largest session that stays
_FEWEST_STEPS = 16


class Store:
    """All calls of one model's `generate` share it, on any thread."""

    def __init__(self, trains: bool) -> None:
        self._trains, self._idle = trains, list[tuple[Any, graphs.Pool | None]]()

    def pop(self) -> tuple[Any, graphs.Pool | None]:
        try:
            return self._idle.pop()  # in one step, since another thread may want it too
        except IndexError:
            return None, None

    def take(self, model: Snapshot, key: object, rows: int, length: int, steps: int) -> Any:
        """A session for rows of this length, which up to `steps` more tokens will follow."""
        (session, pool), steps = self.pop(), max(steps, 1)
        least = length + min(steps, _FEWEST_STEPS)
        if session and session.key == key and session.capacity >= least:
            return session
        return Session(model, rows, _capacity(model, rows, length, steps), key, pool)

    def put(self, session: Any, model: Snapshot, unload: Callable[[bool], bool]) -> None:
        """`unload` is told whether to leave the session its states, and returns whether it did."""
        is_small, is_kept = session.nbytes <= weight_bytes(model) * _KEPT_SHARE, False
        trains = self._trains or model.module.training
        try:
            # NCCL cannot destroy a process group while a graph holds its collectives.
            is_kept = unload(is_small and model.group is None and not trains)
        finally:
            if model.like.is_cuda:  # the next call may be on another stream
                torch.cuda.current_stream().synchronize()
            if not is_kept:
                session.release()
            self._idle[:] = [] if trains else [(session if is_kept else None, session.pool)]
            graphs.destroy_unused()
            if trains and session.pool:  # nothing but graphs could use a pool's memory
                session.pool.release()


def key(model: Snapshot, rows: int, limits: Sequence[int]) -> object:
    """All that a session's graphs rely on. `limits` are the most tokens that each state keeps."""
    return (
        [(weight.data_ptr(), weight.stride()) for weight in model.weights],
        (model.decoder, model.dtype, model.like.device, torch.is_inference_mode_enabled()),
        ([settings for *_, settings in model.mixers], model.decoder.scaling(model.module)),
        (rows, limits),
    )


def rounded(capacity: int) -> int:
    """Up, so that calls of similar lengths can share a graph."""
    return -(-capacity // 1024) * 1024


def _capacity(model: Snapshot, rows: int, length: int, steps: int) -> int:
    """The same on all ranks, since it decides which steps run ahead and which are captured."""
    token_bytes = rows * model.like.itemsize * sum(m.cached_per_token for m, *_ in model.mixers)
    spare = int((weight_bytes(model) / max(token_bytes, 1) + length) * _SPARE_SHARE)
    return model.largest([min(rounded(length + steps), length + max(spare, _FEWEST_STEPS))])[0]


def weight_bytes(model: Snapshot) -> int:
    """A tied head is the embedding, and counts once."""
    return sum({weight.data_ptr(): weight.nbytes for weight in model.weights}.values())
