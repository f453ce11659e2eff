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

PLAIN_KEYWORDS = {*CACHE_NAMES, "attention_mask", "position_ids", "use_cache", "logits_to_keep"}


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
        self.patch, self.model, self.sessions = patch, model, sessions
        self.snapshot, self.inspect = snapshot, inspect
        self.keywords, self.max_length = keywords, max_length
        self._session: Session | None = None
        self._is_declined, self._loaded_length = False, 0
        # Often only one rank has a streamer, but all must issue the same collectives.
        self.custom = Custom(*map(bool, snapshot.largest(custom)))
        self._has_callbacks, self._owes_cache = any(self.custom), caches.is_passed_in(self._cache)
        self.restart = getattr(model.config, snapshot.decoder.restarts_after or "", -1) + 1

    @property
    def cache(self) -> dict[str, Any]:
        """Under this release's name for it."""
        return next({name: self.keywords[name]} for name in CACHE_NAMES if name in self.keywords)

    @property
    def given(self) -> set[str]:
        """For text alone, a multimodal model gets an empty table of its encoders' outputs."""
        found = self.keywords.items()
        return {n for n, v in found if v is not None and not (isinstance(v, dict) and not v)}

    def first(self, input_ids: torch.Tensor, config: Any) -> Any:
        if config.prefill_chunk_size is not None or not self._is_plain(input_ids):
            return self._forward(partial(self.model._prefill, input_ids, config, self.keywords))
        (rows, length), positions = input_ids.shape, self.positions(len(input_ids))
        self.advance({}, 1)
        session = self._open(rows, length, self.max_length - length - 1, padding=None)
        logits = session.prefill(self.snapshot, input_ids, positions, self.patch.calls)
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
        if not self._is_declined and input_ids.shape[1] != self.restart:
            reason = self._take_over(len(input_ids), self.max_length - input_ids.shape[1])
            if reason is not None:
                self.decline(reason)
        if self._session is not None:
            return self._for_callbacks(self._step(self._session, input_ids))
        prepare = self.model.prepare_inputs_for_generation
        inputs = prepare(input_ids, next_sequence_length=1, **self.keywords)
        return self._forward(partial(self.model, **inputs, return_dict=True))

    def decline(self, reason: str) -> None:
        """The model's own forward takes the steps from here on."""
        self._is_declined = True
        self.patch.count_fallback(self.model, reason)

    def drop(self, finished: torch.Tensor) -> bool:
        """Whether these rows get no more logits."""
        return False

    def finish(self, returns_cache: bool, undone: int) -> None:
        """End any session. Its last `undone` steps do not count."""
        session, self._session = self._session, None
        if session is not None:
            length = session.length - undone if returns_cache or self._owes_cache else 0
            unload = partial(caches.unload, session, self.snapshot, self._cache, length)
            self.sessions.put(session, self.snapshot, unload)

    def _continued(self, input_ids: torch.Tensor) -> torch.Tensor | None:
        """The logits from the open session, if it serves one more step."""
        session, length = self._session, input_ids.shape[1]
        has_room = session is not None and session.length < session.capacity
        if not (session and has_room and self.restart != length < self.max_length):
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
        foreseen = 1 if self._has_callbacks else self.max_length - input_ids.shape[1]
        return session.step(self.snapshot, input_ids.select(1, -1), foreseen, self.patch.calls)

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
            self.advance({}, steps)

    @property
    def _cache(self) -> Any:
        return next(iter(self.cache.values()))

    def _forward(self, call: Callable[[], Any]) -> Any:
        """The last logits from the model's own."""
        with caches.rolled_back_on_failure(self.snapshot, self._cache):
            self.advance(outputs := call(), 1)
        return outputs.logits[:, -1]

    def advance(self, outputs: Any, tokens: int) -> None:
        if tokens > 0:
            update = self.model._update_model_kwargs_for_generation
            self.keywords = update(outputs, self.keywords, num_new_tokens=tokens)

    def _is_plain(self, input_ids: torch.Tensor) -> bool:
        """Whether the prompt is all that there is: tokens, without padding or a past."""
        mask, positions = self.keywords.get("attention_mask"), self.keywords["position_ids"]
        model, (rows, tokens) = self.snapshot, input_ids.shape
        return (
            self.given <= PLAIN_KEYWORDS
            and (model.decoder.is_text_only or model.decoder.position_axes == 1)
            and self._cache.get_seq_length() == 0
            and positions.shape[1:] == (tokens,) != (0,)
            and all(mixer.can_prefill(settings, tokens) for mixer, _, settings in model.mixers)
            and caches.fallback_reason(model, self._cache, rows) is None
            and (mask is None or (mask.shape == input_ids.shape and bool(mask.all())))
        )

    def _key(self, model: Snapshot, rows: int) -> object:
        return store.key(model, rows, caches.limits(model, self._cache))

    def _has_changed(self, session: Session, rows: int) -> bool:
        return isinstance(found := self.inspect(), str) or self._key(found, rows) != session.key

    def _take_over(self, rows: int, steps_left: int) -> str | None:
        """From the model's own forward. Or why that has left what the step cannot use."""
        length, mask = int(self._cache.get_seq_length()), self.keywords.get("attention_mask")
        if self._has_callbacks:
            found = caches.foreign_code(self.snapshot, self._cache) or self.inspect()
            if isinstance(found, str):
                return found
            self.snapshot = found
        if not length:
            return "its cache does not hold the prompt"
        if reason := caches.fallback_reason(model := self.snapshot, self._cache, rows):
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
        model = self.snapshot
        key = self._key(model, rows)
        session: Session = self.sessions.take(model, key, rows, length, steps_left)
        if self._has_callbacks:  # one that replaces a weight must not free it under the graph
            self._storages = [weight.untyped_storage() for weight in model.weights]
        caches.load(session, model, self._cache, padding, self.positions(rows)[..., -1:])
        self._session, self._loaded_length = session, length
        return session

    def positions(self, rows: int) -> Any:
        """Of the tokens so far, as the model's rotary embedding takes them."""
        positions, axes = self.keywords["position_ids"], self.snapshot.decoder.position_axes
        positions = positions[-axes:] if positions.ndim == 3 else positions
        return positions.expand(*[axes] * (axes > 1), rows, -1)
