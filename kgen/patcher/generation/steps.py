"""The logits for each token of one call of `generate`, from the decode step wherever it serves."""

from typing import Any, NamedTuple

import torch

from ..attending import CACHE_NAMES
from ..report import Patch
from . import caches, prompt
from .decoder import Decoder, Inspected
from .graphs import Pool
from .session import Session

_PLAIN_KEYWORDS = {*CACHE_NAMES, "attention_mask", "position_ids", "use_cache", "logits_to_keep"}
_SPARE_SHARE = 1 / 16  # of the weights and the cache: the most room for later tokens
_KEPT_SHARE = 1 / 8  # of the weights: the largest session that stays, with its graphs
_FEWEST_STEPS = 16


class Idle(NamedTuple):
    """What one call leaves for the next."""

    session: Session | None = None
    pool: Pool | None = None


class Steps:
    def __init__(
        self,
        patch: Patch,
        decoder: Decoder,
        idle: list[Idle],
        seen: Inspected,
        keywords: dict[str, Any],
        max_length: int,
    ) -> None:
        """`keywords` are transformers' for the model. `idle` is shared by all calls."""
        self._patch, self._decoder, self._idle = patch, decoder, idle
        self._seen, self._model = seen, seen.model
        self._keywords, self._max_length = keywords, max_length
        self._session: Session | None = None
        self._is_declined = False
        self._loaded_length = 0
        # A tied head is the embedding, and counts once.
        self._weight_bytes = sum({w.data_ptr(): w.nbytes for w in seen.weights}.values())
        config = seen.model.config if decoder.architecture.restarts_cache else None
        self._restart = getattr(config, "original_max_position_embeddings", -1) + 1

    @property
    def cache(self) -> dict[str, Any]:
        """Under this release's name for it."""
        return next({name: self._keywords[name]} for name in CACHE_NAMES if name in self._keywords)

    def first(self, input_ids: torch.Tensor, config: Any) -> torch.Tensor:
        if config.prefill_chunk_size is not None or not self._is_plain(input_ids):
            return self._logits_of(self._model._prefill(input_ids, config, self._keywords))
        position_ids, length = self._keywords["position_ids"], input_ids.shape[1]
        self._advance({}, 1)
        session = self._open(
            length, self._max_length - length - 1, input_ids.new_zeros(len(input_ids))
        )
        return session.read(self._seen, input_ids, position_ids, self._patch.calls)

    def can_be_undone(self, input_ids: torch.Tensor) -> bool:
        """Whether `next` may run before it is known that its logits are needed."""
        session, length = self._session, input_ids.shape[1]
        has_room = session is not None and session.length < session.capacity
        return has_room and self._restart != length < self._max_length

    def next(self, input_ids: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        """`tokens` are the last of `input_ids`."""
        steps_left = self._max_length - input_ids.shape[1]
        if not self.can_be_undone(input_ids):
            self.close(is_needed=True)
            if not self._is_declined and input_ids.shape[1] != self._restart:
                self._take_over(len(input_ids), steps_left)
        if self._session is not None:
            return self._session.step(self._seen, tokens, steps_left, self._patch.calls)
        prepare = self._model.prepare_inputs_for_generation
        inputs = prepare(input_ids, next_sequence_length=1, **self._keywords)
        return self._logits_of(self._model(**inputs, return_dict=True))

    def close(self, is_needed: bool, undone: int = 0) -> None:
        """End the session. If the cache `is_needed`, it gets all but the last `undone` steps."""
        session, self._session = self._session, None
        if session is None:
            return
        length, keep = session.length - undone, session.nbytes <= self._weight_bytes * _KEPT_SHARE
        if is_needed:
            session.unload(self._cache, length, keep)
            self._advance({}, length - self._loaded_length)
        if self._seen.norm_weight.is_cuda:  # the next call may be on another stream
            torch.cuda.current_stream().synchronize()
        self._idle[:] = [Idle(session if keep else None, session.pool)]

    @property
    def _cache(self) -> Any:
        return next(iter(self.cache.values()))

    def _logits_of(self, outputs: Any) -> torch.Tensor:
        self._advance(outputs, 1)
        logits: torch.Tensor = outputs.logits[:, -1]
        return logits

    def _advance(self, outputs: Any, tokens: int) -> None:
        if tokens > 0:
            update = self._model._update_model_kwargs_for_generation
            self._keywords = update(outputs, self._keywords, num_new_tokens=tokens)

    def _is_plain(self, input_ids: torch.Tensor) -> bool:
        """Whether the prompt is all that there is: tokens, without padding or a past."""
        given = {name for name, value in self._keywords.items() if value is not None}
        mask, positions = self._keywords.get("attention_mask"), self._keywords["position_ids"]
        return (
            given <= _PLAIN_KEYWORDS
            and self._cache.get_seq_length() == 0
            and positions.shape[1:] == input_ids.shape[1:] != (0,)
            and prompt.can_read(self._decoder, self._seen, input_ids.shape[1])
            and self._cache_objection(len(input_ids)) is None
            and (mask is None or (mask.shape == input_ids.shape and bool(mask.all())))
        )

    def _cache_objection(self, batch: int) -> str | None:
        sizes, windows = self._decoder.sizes, [each.window for each in self._seen.attentions]
        form = self._seen.norm_weight.new_empty(batch, sizes.local_heads[1], 0, sizes.head_dim)
        return caches.objection(self._cache, windows, form)

    def _take_over(self, batch: int, steps_left: int) -> None:
        """From the model's own forward, unless that has left something that the step cannot use."""
        length = self._cache.get_seq_length()
        starts = _starts(
            self._keywords.get("attention_mask"), batch, length, self._seen.norm_weight
        )
        reason = self._cache_objection(batch) if length else "its cache does not hold the prompt"
        if reason or starts is None:
            self._is_declined = True
            self._patch.count_fallback(
                self._model, reason or "its attention mask is not left padding"
            )
        else:
            self._open(length, steps_left, starts)

    def _open(self, length: int, steps_left: int, starts: torch.Tensor) -> Session:
        seen, sizes, batch = self._seen, self._decoder.sizes, len(starts)
        like, heads = seen.norm_weight, sizes.local_heads[1]
        token_bytes = 2 * len(seen.layers) * batch * heads * sizes.head_dim * like.itemsize
        spare = max(int((self._weight_bytes / token_bytes + length) * _SPARE_SHARE), _FEWEST_STEPS)
        capacity = min(caches.rounded(length + steps_left), length + spare)
        key = (
            [(weight.data_ptr(), weight.stride()) for weight in seen.weights],
            (batch, like.dtype, like.device, torch.is_inference_mode_enabled()),
            (seen.attentions, seen.multipliers, caches.slots(self._cache, 2**31)),
        )
        (session, pool), needed = self._take_idle(), length + min(steps_left, _FEWEST_STEPS)
        if session is None or session.key != key or session.capacity < needed:
            session = Session(self._decoder, seen, batch, capacity, key, pool)
        session.load(self._cache, starts, self._positions(batch))
        self._session, self._loaded_length = session, length
        return session

    def _take_idle(self) -> Idle:
        try:
            return self._idle.pop()  # in one step, since another thread may want it too
        except IndexError:
            return Idle()

    def _positions(self, batch: int) -> torch.Tensor:
        """Of the next tokens, as the model's rotary embedding takes them."""
        positions: torch.Tensor = self._keywords["position_ids"][..., -1:]
        if (axes := self._decoder.architecture.position_axes) == 1:
            return positions.expand(batch, 1)
        return (positions[-axes:] if positions.ndim == 3 else positions).expand(axes, batch, 1)


def _starts(
    mask: torch.Tensor | None, batch: int, length: int, like: torch.Tensor
) -> torch.Tensor | None:
    """Where each row's tokens begin, if the mask hides only what is before them."""
    if mask is None:
        return like.new_zeros(batch, dtype=torch.int32)
    if mask.shape != (batch, length + 1):
        return None
    is_hidden = mask == 0
    return None if (is_hidden[:, 1:] & ~is_hidden[:, :-1]).any() else is_hidden.sum(1)
