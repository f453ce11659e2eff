"""The logits for each token of one call of `generate`, from the engine wherever that serves."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ...engine import Snapshot, store
from ...engine.session import Session
from ...report import Patch
from ...state.padding import Padding
from ..guard import CACHE_NAMES
from . import caches
from .callbacks import Custom

_PLAIN_KEYWORDS = {*CACHE_NAMES, "attention_mask", "position_ids", "use_cache", "logits_to_keep"}


class Steps:
    def __init__(
        self,
        patch: Patch,
        model: Any,
        snapshot: Snapshot,
        inspect: Callable[[], Snapshot | str],
        sessions: store.Store,
        keywords: dict[str, Any],
        max_length: int,
        custom: Custom,
    ) -> None:
        """`keywords` are transformers' for the model. `inspect` takes a new snapshot."""
        self._patch, self._model, self._sessions = patch, model, sessions
        self._snapshot, self._inspect = snapshot, inspect
        self._keywords, self._max_length = keywords, max_length
        self._session: Session | None = None
        self._is_declined, self._loaded_length = False, 0
        # Often only one rank has a streamer, but all must issue the same collectives.
        self.custom = Custom(*map(bool, snapshot.largest(custom)))
        self._has_callbacks, self._owes_cache = any(self.custom), caches.is_passed_in(self._cache)
        self._restart = getattr(model.config, snapshot.decoder.restarts_after or "", -1) + 1

    @property
    def cache(self) -> dict[str, Any]:
        """Under this release's name for it."""
        return next({name: self._keywords[name]} for name in CACHE_NAMES if name in self._keywords)

    def first(self, input_ids: torch.Tensor, config: Any) -> Any:
        if config.prefill_chunk_size is not None or not self._is_plain(input_ids):
            return self._forward(partial(self._model._prefill, input_ids, config, self._keywords))
        (rows, length), positions = input_ids.shape, self._positions(len(input_ids))
        self._advance({}, 1)
        session = self._open(rows, length, self._max_length - length - 1, padding=None)
        logits = session.prefill(self._snapshot, input_ids, positions, self._patch.calls)
        return self._for_callbacks(logits)

    def ahead(self, input_ids: torch.Tensor) -> torch.Tensor | None:
        """`next`, if that can run before it is known that its logits are needed."""
        if self.custom.streamer or self._session is None or not self._session.can_undo_step:
            return None
        return self._continued(input_ids)

    def next(self, input_ids: torch.Tensor) -> Any:
        if (logits := self._continued(input_ids)) is not None:
            return logits
        self._hand_back()
        if not self._is_declined and input_ids.shape[1] != self._restart:
            reason = self._take_over(len(input_ids), self._max_length - input_ids.shape[1])
            if reason is not None:
                self._is_declined = True
                self._patch.count_fallback(self._model, reason)
        if self._session is not None:
            return self._for_callbacks(self._step(self._session, input_ids))
        prepare = self._model.prepare_inputs_for_generation
        inputs = prepare(input_ids, next_sequence_length=1, **self._keywords)
        return self._forward(partial(self._model, **inputs, return_dict=True))

    def finish(self, returns_cache: bool, undone: int) -> None:
        """End any session. Its last `undone` steps do not count."""
        session, self._session = self._session, None
        if session is not None:
            length = session.length - undone if returns_cache or self._owes_cache else 0
            unload = partial(caches.unload, session, self._snapshot, self._cache, length)
            self._sessions.put(session, self._snapshot, unload)

    def _continued(self, input_ids: torch.Tensor) -> torch.Tensor | None:
        """The logits from the open session, if it serves one more step."""
        session, length = self._session, input_ids.shape[1]
        has_room = session is not None and session.length < session.capacity
        if not (session and has_room and self._restart != length < self._max_length):
            return None
        # A graph runs at once, and the host meanwhile looks for what a callback has changed.
        is_early = session.replays_step or not self._has_callbacks
        logits = self._step(session, input_ids) if is_early else None
        if self._has_callbacks and self._has_changed(session, len(input_ids)):
            self._hand_back(undone=is_early)
            return None
        return logits if is_early else self._step(session, input_ids)

    def _step(self, session: Session, input_ids: torch.Tensor) -> Any:
        # A callback may change the rotary embedding, so its values cannot be computed ahead.
        foreseen = 1 if self._has_callbacks else self._max_length - input_ids.shape[1]
        return session.step(self._snapshot, input_ids.select(1, -1), foreseen, self._patch.calls)

    def _for_callbacks(self, logits: torch.Tensor) -> torch.Tensor:
        """They can reach a cache that was passed in, so it has its tokens between the steps."""
        if self._has_callbacks and self._owes_cache:
            logits = logits.clone()  # another call may take the session
            self._hand_back()
        return logits

    def _hand_back(self, undone: int = 0) -> None:
        """End the session, and leave all as the model's forward needs it for the next token."""
        if self._session is not None:
            steps = self._session.length - undone - self._loaded_length
            self.finish(returns_cache=True, undone=undone)
            self._advance({}, steps)

    @property
    def _cache(self) -> Any:
        return next(iter(self.cache.values()))

    def _forward(self, call: Callable[[], Any]) -> Any:
        """The last logits from the model's own."""
        with caches.rolled_back_on_failure(self._snapshot, self._cache):
            self._advance(outputs := call(), 1)
        return outputs.logits[:, -1]

    def _advance(self, outputs: Any, tokens: int) -> None:
        if tokens > 0:
            update = self._model._update_model_kwargs_for_generation
            self._keywords = update(outputs, self._keywords, num_new_tokens=tokens)

    def _is_plain(self, input_ids: torch.Tensor) -> bool:
        """Whether the prompt is all that there is: tokens, without padding or a past."""
        given = {name for name, value in self._keywords.items() if value is not None}
        mask, positions = self._keywords.get("attention_mask"), self._keywords["position_ids"]
        model, (rows, tokens) = self._snapshot, input_ids.shape
        return (
            given <= _PLAIN_KEYWORDS
            and model.decoder.is_text_only
            and self._cache.get_seq_length() == 0
            and positions.shape[1:] == (tokens,) != (0,)
            and all(mixer.can_prefill(settings, tokens) for mixer, _, settings in model.mixers)
            and caches.fallback_reason(model, self._cache, rows) is None
            and (mask is None or (mask.shape == input_ids.shape and bool(mask.all())))
        )

    def _key(self, model: Snapshot, rows: int) -> object:
        return store.key(model, rows, caches.limits(model, self._cache))

    def _has_changed(self, session: Session, rows: int) -> bool:
        return isinstance(found := self._inspect(), str) or self._key(found, rows) != session.key

    def _take_over(self, rows: int, steps_left: int) -> str | None:
        """From the model's own forward. Or why that has left what the step cannot use."""
        length, mask = int(self._cache.get_seq_length()), self._keywords.get("attention_mask")
        if self._has_callbacks:
            found = caches.foreign_code(self._snapshot, self._cache) or self._inspect()
            if isinstance(found, str):
                return found
            self._snapshot = found
        if not length:
            return "its cache does not hold the prompt"
        if reason := caches.fallback_reason(model := self._snapshot, self._cache, rows):
            return reason
        if mask is not None and mask.shape != (rows, length + 1):
            return "its attention mask does not cover its cache"
        padding = None if mask is None else Padding(mask[:, :length])
        is_flash = model.backbone.config._attn_implementation.startswith("flash")
        if padding and not padding.is_left and is_flash and any(s.window for *_, s in model.mixers):
            return "FlashAttention's window leaves out padding in mid-row"
        self._open(rows, length, steps_left, padding)
        return None

    def _open(self, rows: int, length: int, steps_left: int, padding: Padding | None) -> Session:
        model = self._snapshot
        session = self._sessions.take(model, self._key(model, rows), rows, length, steps_left)
        if self._has_callbacks:  # one that replaces a weight must not free it under the graph
            self._storages = [weight.untyped_storage() for weight in model.weights]
        caches.load(session, model, self._cache, padding, self._positions(rows)[..., -1:])
        self._session, self._loaded_length = session, length
        return session

    def _positions(self, rows: int) -> Any:
        """Of the tokens so far, as the model's rotary embedding takes them."""
        positions, axes = self._keywords["position_ids"], self._snapshot.decoder.position_axes
        positions = positions[-axes:] if positions.ndim == 3 else positions
        return positions.expand(*[axes] * (axes > 1), rows, -1)
