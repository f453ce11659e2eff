"""The logits for each token of one call of `generate`, from the decode step wherever it serves."""

from typing import Any

import torch

from .. import guard, shards
from ..attending import CACHE_NAMES
from ..report import Patch
from . import caches, prompt, stock, store
from .callbacks import Custom
from .decoder import Decoder, Inspected
from .padding import Padding
from .session import Session

_PLAIN_KEYWORDS = {*CACHE_NAMES, "attention_mask", "position_ids", "use_cache", "logits_to_keep"}


class Steps:
    def __init__(
        self,
        patch: Patch,
        decoder: Decoder,
        sessions: store.Store,
        seen: Inspected,
        keywords: dict[str, Any],
        max_length: int,
        custom: Custom,
    ) -> None:
        """`keywords` are transformers' for the model."""
        self._patch, self._decoder, self._sessions = patch, decoder, sessions
        self._seen, self._model = seen, seen.model
        self._keywords, self._max_length = keywords, max_length
        self._session: Session | None = None
        self._is_declined = False
        self._loaded_length = 0
        self._storages: list[torch.UntypedStorage] = []
        # Often only one rank has a streamer, but all must issue the same collectives.
        self.custom = Custom(*map(bool, shards.largest(custom, seen.group, seen.norm_weight)))
        self._has_callbacks, self._owes_cache = any(self.custom), caches.is_passed_in(self._cache)
        config = seen.model.config if decoder.architecture.restarts_cache else None
        self._restart = getattr(config, "original_max_position_embeddings", -1) + 1

    @property
    def cache(self) -> dict[str, Any]:
        """Under this release's name for it."""
        return next({name: self._keywords[name]} for name in CACHE_NAMES if name in self._keywords)

    def first(self, input_ids: torch.Tensor, config: Any) -> torch.Tensor:
        if config.prefill_chunk_size is not None or not self._is_plain(input_ids):
            with caches.rolled_back_on_failure(self._cache):
                return self._logits_of(self._model._prefill(input_ids, config, self._keywords))
        position_ids, (batch, length) = self._keywords["position_ids"], input_ids.shape
        self._advance({}, 1)
        session = self._open(batch, length, self._max_length - length - 1, padding=None)
        logits = session.read(self._seen, input_ids, position_ids, self._patch.calls)
        return self._for_callbacks(logits)

    def ahead(self, input_ids: torch.Tensor) -> torch.Tensor | None:
        """`next`, if that can run before it is known that its logits are needed."""
        if self.custom.streamer or self._session is None or not self._session.can_undo_step:
            return None
        return self._continued(input_ids)

    def next(self, input_ids: torch.Tensor) -> torch.Tensor:
        if (logits := self._continued(input_ids)) is not None:
            return logits
        self._hand_back()
        if not self._is_declined and input_ids.shape[1] != self._restart:
            self._take_over(len(input_ids), self._max_length - input_ids.shape[1])
        if self._session is not None:
            return self._for_callbacks(self._step(self._session, input_ids))
        prepare = self._model.prepare_inputs_for_generation
        inputs = prepare(input_ids, next_sequence_length=1, **self._keywords)
        with caches.rolled_back_on_failure(self._cache):
            return self._logits_of(self._model(**inputs, return_dict=True))

    def finish(self, returns_cache: bool, undone: int) -> None:
        """End any session. Its last `undone` steps do not count."""
        session, self._session = self._session, None
        if session is not None:
            length = session.length - undone if returns_cache or self._owes_cache else 0
            self._sessions.put(session, self._seen, self._cache, length)

    def _continued(self, input_ids: torch.Tensor) -> torch.Tensor | None:
        """The logits from the open session, if it serves one more step."""
        session, length = self._session, input_ids.shape[1]
        has_room = session is not None and session.length < session.capacity
        if not (session and has_room and self._restart != length < self._max_length):
            return None
        logits = self._step(session, input_ids)
        # Only now, so that the GPU works while the host looks for what a callback has changed.
        if self._has_callbacks and self._has_changed(session, len(input_ids)):
            self._hand_back(undone=1)
            return None
        return logits

    def _step(self, session: Session, input_ids: torch.Tensor) -> torch.Tensor:
        # A callback may change the rotary embedding, so its values cannot be computed ahead.
        foreseen = 1 if self._has_callbacks else self._max_length - input_ids.shape[1]
        return session.step(self._seen, input_ids.select(1, -1), foreseen, self._patch.calls)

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

    def _inspect(self) -> Inspected | str:
        return guard.context() or self._decoder.inspect(self._model)

    def _has_changed(self, session: Session, batch: int) -> bool:
        if isinstance(seen := self._inspect(), str):
            return True
        return store.key(self._decoder, seen, self._cache, batch) != session.key

    def _take_over(self, batch: int, steps_left: int) -> None:
        """From the model's own forward, unless that has left something that the step cannot use."""
        length, mask = self._cache.get_seq_length(), self._keywords.get("attention_mask")
        if self._has_callbacks:
            found = stock.cache_mismatch(self._cache) or self._inspect()
            if isinstance(found, str):
                return self._decline(found)
            self._seen = found
        if not length:
            return self._decline("its cache does not hold the prompt")
        if reason := self._cache_objection(batch):
            return self._decline(reason)
        if mask is not None and mask.shape != (batch, length + 1):
            return self._decline("its attention mask does not cover its cache")
        padding = None if mask is None else Padding(mask[:, :length])
        if padding and not padding.is_left and self._seen.has_flash_window:
            return self._decline("FlashAttention's window leaves out padding in mid-row")
        self._open(batch, length, steps_left, padding)

    def _decline(self, reason: str) -> None:
        self._is_declined = True
        self._patch.count_fallback(self._model, reason)

    def _open(self, batch: int, length: int, steps_left: int, padding: Padding | None) -> Session:
        seen = self._seen
        session = self._sessions.take(self._decoder, seen, self._cache, (batch, length), steps_left)
        if self._has_callbacks:  # one that replaces a weight must not free it under the graph
            self._storages = [weight.untyped_storage() for weight in seen.weights]
        session.load(self._cache, padding, self._positions(batch))
        self._session, self._loaded_length = session, length
        return session

    def _positions(self, batch: int) -> torch.Tensor:
        """Of the next tokens, as the model's rotary embedding takes them."""
        positions: torch.Tensor = self._keywords["position_ids"][..., -1:]
        if (axes := self._decoder.architecture.position_axes) == 1:
            return positions.expand(batch, 1)
        return (positions[-axes:] if positions.ndim == 3 else positions).expand(axes, batch, 1)
